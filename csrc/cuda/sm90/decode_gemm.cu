// The GEMMs of a decode step with up to 256 rows, with the bias, activation and residual after them.
//
// The weights are wgmma's left side, and the rows of x its columns, so the rows need no tile of 64 to fill
// and a weight can be read once. A block has a tile of two strips of 64 weight rows: neighbours, or the same
// rows of gate and up. A warpgroup sums each, and one more warp feeds them. x comes from L2 for every tile,
// which would outweigh the weights, so the two blocks of a cluster take neighbouring tiles and each fetch
// half of it for both.
//
// A narrow result has too few tiles for the SMs. Its depth is then split among blocks, which leave float32
// sums for a second kernel to add in a fixed order.
//
// A block fills its ring with weights before it waits for the previous kernel.
#include <limits.h>

#include "cuda/decode/matvec.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fl::sm90 {
namespace {

constexpr int STRIP = 64, GROUPS = 2, OUTPUTS = GROUPS * STRIP, DEPTH = 64;
constexpr int SUMMERS = GROUPS * WARPGROUP, THREADS = SUMMERS + 32;
constexpr int MAX_ROWS = 256, MAX_SPLITS = 8;

template <int ROWS>
struct Shared {
    struct Stage {
        Tile<STRIP, DEPTH> weights[GROUPS];
        Tile<ROWS, DEPTH> x;
    };
    static constexpr int STAGES = (192 << 10) / sizeof(Stage);
    static_assert(sizeof(Stage) == (OUTPUTS + ROWS) * DEPTH * 2, "TMA brings every byte");

    union {
        Stage stages[STAGES];
        float sums[ROWS][OUTPUTS + 4]; // the padding keeps a warp's stores in different banks
    };
    Ring<STAGES, BY_WARPS> ring; // a stage is free when the warps of both blocks have read it
};

// How the work is shared among blocks, which are ordered by tile, then by their rows, then by split.
struct Cut {
    int tiles; // an even number, of which the last may be empty
    int block_rows, row_tiles, steps, splits;
    bool is_direct; // the blocks finish the result themselves

    Cut(const fl_matvec_problem &p, int block_rows, int splits)
        : block_rows(block_rows), row_tiles((int)fl_ceil_div(p.rows, block_rows)),
          steps((int)fl_ceil_div(p.width, DEPTH)), splits(splits),
          is_direct(splits == 1 && !p.addend.data) { // a block's loads of an addend would wait for each other
        int64_t strips = 0;
        for (int i = 0; i < p.part_count; i++) strips += fl_ceil_div(p.parts[i].outputs, STRIP);
        tiles = (int)fl_round_up(fl_ceil_div(strips, GROUPS), 2);
    }

    int64_t blocks() const { return (int64_t)tiles * row_tiles * splits; }
    size_t partial_bytes(int64_t rows) const {
        return is_direct ? 0 : splits * rows * tiles * OUTPUTS * sizeof(float);
    }
};

struct Maps {
    TensorMap x, weights[sizeof(fl_matvec_problem::parts) / sizeof(fl_weights)];
};

// Where a strip of a tile starts, in its part and in the result. That is past the last part's end if nowhere.
struct Strip {
    int part, first, col;

    FL_DEVICE Strip(const fl_matvec_problem &p, int tile, int index)
        : part(p.gated ? index : 0), first((p.gated ? tile : GROUPS * tile + index) * STRIP), col(first) {
        for (; !p.gated && part + 1 < p.part_count && first >= p.parts[part].outputs; part++) {
            const int outputs = (int)p.parts[part].outputs, padded = (int)fl_round_up(outputs, STRIP);
            first -= padded, col -= padded - outputs;
        }
    }
};

// ---- The result ----

// The columns of a tile that it has: if gated, each takes a sum from both strips.
__host__ FL_DEVICE int cols_of_tile(const fl_matvec_problem &p) { return p.gated ? STRIP : OUTPUTS; }

// WIDE columns of the result, from a tile's column `index` on.
template <typename T>
struct Columns {
    int index, col;
    bool exist;
    Vec<WIDE> biases[2] = {}; // the second is up's

    FL_DEVICE Columns(const fl_matvec_problem &p, int tile, int index) : index(index) {
        const Strip strip(p, tile, index / STRIP);
        const int output = strip.first + index % STRIP;
        col = strip.col + index % STRIP, exist = output < p.parts[strip.part].outputs;
        UNROLLED (i, 2)
            if (exist && i <= p.gated && p.parts[strip.part + i].bias.data)
                biases[i] = load<T, WIDE>(p.parts[strip.part + i].bias, 0, output);
    }

    // sums_at(index) gives the row's sums for those columns of the tile.
    template <typename SumsAt>
    FL_DEVICE void finish(const fl_matvec_problem &p, int row, SumsAt sums_at) const {
        const Vec<WIDE> addend = p.addend.data ? load<T, WIDE>(p.addend, row, col) : Vec<WIDE>{};
        const Vec<WIDE> up = p.gated ? sums_at(index + STRIP) : Vec<WIDE>{};
        Vec<WIDE> y = sums_at(index);
        UNROLLED (i, WIDE) y[i] += biases[0][i];
        if (p.activates)
            UNROLLED (i, WIDE) y[i] = activated(p.function, y[i]);
        UNROLLED (i, WIDE) y[i] = y[i] * (p.gated ? up[i] + biases[1][i] : 1) + addend[i];
        store<T>(p.y, row, col, y);
    }
};

// `partials` is [splits, rows, tiles, OUTPUTS].
FL_DEVICE float *partials_at(float *partials, const fl_matvec_problem &p, const Cut &cut, int split, int row,
                             int tile) {
    return partials + ((split * p.rows + row) * cut.tiles + tile) * OUTPUTS;
}

// A thread has one row's Columns.
template <typename T>
__global__ void finish_kernel(const __grid_constant__ fl_matvec_problem p, const Cut cut, float *partials) {
    const unsigned packs = cols_of_tile(p) / WIDE, thread = (unsigned)thread_in_grid();
    const int tile = thread / packs % cut.tiles, row = thread / packs / cut.tiles;
    const Columns<T> columns(p, tile, thread % packs * WIDE);
    follow_previous_kernel();
    if (row >= p.rows || !columns.exist) return;
    columns.finish(p, row, [&](int index) {
        Vec<WIDE> each[MAX_SPLITS] = {}, total = {};
        UNROLLED (split, MAX_SPLITS)
            if (split < cut.splits)
                each[split] = unpack(
                    *(const Pack<float, WIDE> *)(partials_at(partials, p, cut, split, row, tile) + index));
        UNROLLED (split, MAX_SPLITS)
            UNROLLED (i, WIDE) total[i] += each[split][i];
        return total;
    });
}

// ---- The sums ----

// One block's share.
struct Job {
    int tile, first_row, split, first_step, steps;

    FL_DEVICE explicit Job(const Cut &cut)
        : tile(blockIdx.x % cut.tiles), first_row(blockIdx.x / cut.tiles % cut.row_tiles * cut.block_rows),
          split(blockIdx.x / cut.tiles / cut.row_tiles), first_step(cut.steps * split / cut.splits),
          steps(cut.steps * (split + 1) / cut.splits - first_step) {}
};

// One thread calls it.
template <int ROWS>
FL_DEVICE void feed(const fl_matvec_problem &p, const Maps &maps, const Job &job, Shared<ROWS> &shared) {
    constexpr int STAGES = Shared<ROWS>::STAGES;
    const Strip strips[] = {{p, job.tile, 0}, {p, job.tile, 1}};
    const int own_row = job.tile % 2 * ROWS / 2, early = min(job.steps, STAGES);
    const auto load_weights = [&](unsigned step) {
        auto &stage = shared.stages[step % STAGES];
        Barrier &landed = shared.ring.full[step % STAGES];
        landed.arrive_expecting(sizeof stage);
        UNROLLED (i, GROUPS)
            stage.weights[i].load(maps.weights[strips[i].part], {0, 0, strips[i].first}, landed,
                                  (job.first_step + step) * DEPTH);
    };
#pragma unroll 1
    for (int step = 0; step < early; step++) load_weights(step);
    wait_for_previous_kernel();
#pragma unroll 1
    for (unsigned step = 0; step < job.steps; step++) {
        if (step >= early) {
            shared.ring.empty[step % STAGES].wait(step / STAGES - 1);
            load_weights(step);
        }
        load_box_for_pair(shared.stages[step % STAGES].x.chunks[0][own_row], maps.x,
                          {0, 0, job.first_row + own_row}, (job.first_step + step) * DEPTH,
                          shared.ring.full[step % STAGES]);
    }
}

// Only a stage that will be filled again is released, so no signal can outlive the block that it is for.
template <typename T, int ROWS>
FL_DEVICE void multiply(const Job &job, Shared<ROWS> &shared, Accumulator<16, ROWS> &sums) {
    constexpr int STAGES = Shared<ROWS>::STAGES;
    const int group = warpgroup_index();
#pragma unroll 1
    for (unsigned step = 0; step < job.steps; step++) {
        const auto &stage = shared.stages[step % STAGES];
        shared.ring.wait(step);
        start_wgmma<T, DEPTH>(sums, stage.weights[group].rows().within_block(), stage.x.rows().within_block(),
                              step > 0);
        wait_for_wgmma<1>();
        if (step > 0 && step - 1 + STAGES < job.steps && lane_index() < 2)
            shared.ring.empty[(step - 1) % STAGES].arrive_in(lane_index());
    }
    wait_for_wgmma<0>(sums);
}

template <typename T, int ROWS>
__global__ void __cluster_dims__(2) __launch_bounds__(THREADS, 1)
    decode_gemm_kernel(const __grid_constant__ Maps maps, const __grid_constant__ fl_matvec_problem p,
                       const Cut cut, float *partials) {
    auto &shared = shared_memory<Shared<ROWS>>();
    const Job job(cut);
    if (threadIdx.x == 0) shared.ring.init(2 * GROUPS);
    publish_shared_stores();
    __syncthreads();
    sync_cluster();
    admit_next_kernel();

    if (warpgroup_index() == GROUPS) {
        if (elect_one()) feed(p, maps, job, shared);
        __syncwarp();
        return sync_cluster();
    }
    Accumulator<16, ROWS> sums = {};
    multiply<T>(job, shared, sums);
    sync_cluster(); // both rings have been read, so none of this block's copies is still under way

    // The sums have a weight in each row. Through shared memory, a thread gets adjacent columns of the
    // result.
    const int first_output = 16 * warp_index();
    UNROLLED (r, sums.OWN_ROWS)
        UNROLLED (c, sums.OWN_COLS) shared.sums[sums.col_of(c)][first_output + sums.row_of(r)] = sums(r, c);
    named_wait(1, SUMMERS);
    wait_for_previous_kernel();

    const int rows = min((int)p.rows - job.first_row, ROWS);
    if (cut.is_direct) {
        const int packs = cols_of_tile(p) / WIDE;
        const Columns<T> columns(p, job.tile, threadIdx.x % packs * WIDE);
#pragma unroll 1
        for (int row = threadIdx.x / packs; row < rows && columns.exist; row += SUMMERS / packs)
            columns.finish(p, job.first_row + row, [&](int index) {
                return unpack(*(const Pack<float, WIDE> *)&shared.sums[row][index]);
            });
    } else {
        static_assert(OUTPUTS * sizeof(float) == 32 * sizeof(uint4), "a warp moves a row at once");
#pragma unroll 4
        for (int row = warp_index(); row < rows; row += SUMMERS / 32)
            ((uint4 *)partials_at(partials, p, cut, job.split, job.first_row + row, job.tile))[lane_index()] =
                ((const uint4 *)shared.sums[row])[lane_index()];
    }
}

// ---- Choosing a cut ----

// The rates are round figures for an H100, and none has been measured with these kernels.
double microseconds_of(const fl_matvec_problem &p, const Cut &cut, const Gpu &gpu) {
    constexpr double MEMORY_BYTES = 3e6, L2_BYTES = 5e6, SM_PRODUCTS = 2.5e6; // in a microsecond
    constexpr double BLOCK = 3, SECOND_KERNEL = 2;                            // microseconds
    const double weight_bytes = 2.0 * cut.tiles * OUTPUTS * cut.steps * DEPTH;
    const double from_l2 = weight_bytes * (cut.row_tiles + p.rows / (2.0 * OUTPUTS)); // x once for each pair
    const double of_block =
        (double)fl_ceil_div(cut.steps, cut.splits) * DEPTH * OUTPUTS * cut.block_rows / SM_PRODUCTS;
    const double summing = fl_ceil_div(cut.blocks(), gpu.sm_count) * (of_block + BLOCK);
    const double reading = fmax(weight_bytes / MEMORY_BYTES, from_l2 / L2_BYTES);
    const double finishing = cut.is_direct ? 0 : SECOND_KERNEL + 2 * cut.partial_bytes(p.rows) / L2_BYTES;
    return fmax(summing, reading + BLOCK) + finishing;
}

Cut best_cut(const fl_matvec_problem &p, const Gpu &gpu) {
    Cut best(p, MAX_ROWS / 2, 1);
    for (int block_rows = MAX_ROWS / 2; block_rows <= MAX_ROWS; block_rows *= 2)
        for (int splits = 1; splits <= fl_min(MAX_SPLITS, best.steps); splits++)
            if (const Cut cut(p, block_rows, splits);
                microseconds_of(p, cut, gpu) < microseconds_of(p, best, gpu))
                best = cut;
    return best;
}

template <typename T, int ROWS>
fl_status run(const fl_call *call, const fl_matvec_problem &p, const Cut &cut, float *partials) {
    static_assert(sizeof(Shared<ROWS>) <= HOPPER_SHARED_BYTES, "a block has no more shared memory");
    Maps maps = {};
    FL_TRY(map_matrix(call, p.x, p.rows, p.width, ROWS / 2, &maps.x));
    for (int i = 0; i < p.part_count; i++)
        FL_TRY(map_matrix(call, p.parts[i].weight, p.parts[i].outputs, p.width, STRIP, &maps.weights[i]));
    FL_TRY(launch(call, decode_gemm_kernel<T, ROWS>,
                  {cut.blocks(), dim3(THREADS), sizeof(Shared<ROWS>), EARLY, 0}, maps, p, cut, partials));
    if (cut.is_direct) return FL_OK;
    Grid grid = grid_over(p.rows * cut.tiles * cols_of_tile(p) / WIDE);
    grid.start = EARLY;
    return launch(call, finish_kernel<T>, grid, p, cut, partials);
}

} // namespace

bool suits_decode_gemm(const fl_matvec_problem &p) {
    constexpr int64_t MOST = 1 << 24; // so that every index fits an int
    const auto can_be_mapped = [&](fl_rows x) { return x.stride >= p.width && x.stride < INT_MAX; };
    bool suits = p.rows <= MAX_ROWS && !p.gain.data && !p.tail.residual.data && p.width > 0 &&
                 p.width <= MOST && can_be_mapped(p.x) && all_aligned(p.y, p.addend);
    for (int i = 0; i < p.part_count; i++) {
        const fl_weights &part = p.parts[i];
        suits &= part.outputs > 0 && part.outputs <= MOST && part.outputs % WIDE == 0 &&
                 can_be_mapped(part.weight) && is_aligned(part.bias);
    }
    return suits;
}

fl_status decode_gemm(const fl_call *call, const fl_matvec_problem &p) {
    const Cut cut = best_cut(p, gpu_of(call));
    const size_t bytes = cut.partial_bytes(p.rows);
    float *partials;
    FL_TRY(fl_reserve(call, 1, &bytes, (void **)&partials));
    return with_half_type(p.x.dtype, [&](auto type) {
        using T = decltype(type);
        return cut.block_rows == MAX_ROWS ? run<T, MAX_ROWS>(call, p, cut, partials)
                                          : run<T, MAX_ROWS / 2>(call, p, cut, partials);
    });
}

} // namespace fl::sm90
