// The GEMMs of a decode step whose x does not fit in shared memory: up to 64 rows against weights that are
// read once, with the bias, activation and residual after them.
//
// A block makes OUTPUTS columns of the result. It streams their weights from memory, and x from L2, through a
// ring of stages. Each warp multiplies its own 32 columns of every stage, and the warps' sums are added in a
// fixed order at the end. K is never split among blocks, so a narrow result takes narrow tiles to reach every
// SM, and a wide one takes wide tiles to read x less often.
//
// A block fills its ring with weights before it waits for the previous kernel, and lets the next one start
// once it has asked for its last stage.
#include "cuda/decode/matvec.cuh"
#include "cuda/tile.cuh"

namespace fl {
namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS, WARP_DEPTH = 32;
constexpr int MAX_ROWS = MAX_SKINNY_ROWS, MIN_OUTPUTS = 16, MAX_OUTPUTS = 128;
constexpr int MIN_STAGES = 2, MAX_STAGES = 8;

template <int ROWS_, int OUTPUTS_>
struct Shape {
    static constexpr int ROWS = ROWS_, OUTPUTS = OUTPUTS_;
    static constexpr int WARP_OUTPUTS = OUTPUTS < 32 ? OUTPUTS : 32;
    static constexpr int SLICES = WARPS / (OUTPUTS / WARP_OUTPUTS); // warps that share outputs, and split K
    static constexpr int DEPTH = SLICES * WARP_DEPTH;

    struct Stage {
        Tile<OUTPUTS, DEPTH> weights; // if gated, half are of gate, and then the same rows of up
        Tile<ROWS, DEPTH> x;
    };

    // They take the ring's place. The padding keeps four rows in different banks.
    using Sums = float[SLICES][ROWS][OUTPUTS + 8];
};

// Where a row of the block's tile of weights comes from. `row` is past the part's end if nowhere.
struct Source {
    const fl_weights &part;
    int row;

    FL_DEVICE bool exists() const { return row < part.outputs; }

    template <typename T>
    FL_DEVICE float bias() const {
        return exists() && part.bias.data ? load<T, 1>(part.bias, 0, row)[0] : 0;
    }
};

template <int OUTPUTS>
FL_DEVICE Source source_of(const fl_matvec_problem &p, int index) {
    constexpr int HALF = OUTPUTS / 2;
    if (p.gated) return {p.parts[index / HALF], (int)blockIdx.x * HALF + index % HALF};
    int part = 0, row = blockIdx.x * OUTPUTS + index;
    while (part + 1 < p.part_count && row >= p.parts[part].outputs) row -= (int)p.parts[part++].outputs;
    return {p.parts[part], row};
}

// A thread's share of each stage's weights: one pack of every STEP-th row.
template <typename S>
struct WeightStream {
    static constexpr int PACKS = S::DEPTH / WIDE, STEP = THREADS / PACKS, COUNT = S::OUTPUTS / STEP;
    const int row = threadIdx.x / PACKS, col = threadIdx.x % PACKS * WIDE;
    const uint16_t *starts[COUNT];
    int ends[COUNT]; // the `done` from which a pack lies outside the weights

    FL_DEVICE explicit WeightStream(const fl_matvec_problem &p) {
        UNROLLED (i, COUNT) {
            const Source source = source_of<S::OUTPUTS>(p, row + i * STEP);
            const fl_rows weight = source.part.weight;
            starts[i] = (const uint16_t *)weight.data + source.row * weight.stride + col;
            ends[i] = source.exists() ? (int)p.width - col : 0;
        }
    }

    // Columns [done, done + DEPTH).
    FL_DEVICE void fetch(typename S::Stage &stage, int done) const {
        UNROLLED (i, COUNT)
            stream_pack(stage.weights.at(row, col).plus(i * STEP, 0), starts[i] + done, done < ends[i]);
    }
};

template <typename T, typename S>
FL_DEVICE void finish(const fl_matvec_problem &p, const typename S::Sums &sums) {
    constexpr int HALF = S::OUTPUTS / 2;
    const int cols = p.gated ? HALF : S::OUTPUTS, index = threadIdx.x % cols;
    const Source source = source_of<S::OUTPUTS>(p, index);
    if (!source.exists()) return;
    const float bias = source.bias<T>();
    const float up_bias = p.gated ? source_of<S::OUTPUTS>(p, index + HALF).template bias<T>() : 0;
    const auto total = [&](int row, int col, float sum) {
        UNROLLED (slice, S::SLICES) sum += sums[slice][row][col];
        return sum;
    };
#pragma unroll 2
    for (int row = threadIdx.x / cols; row < (int)p.rows; row += THREADS / cols) {
        float y = total(row, index, bias);
        if (p.activates) y = activated(p.function, y);
        if (p.gated) y *= total(row, index + HALF, up_bias);
        store<T>(p.y, row, blockIdx.x * cols + index, Vec<1>{y});
    }
}

template <typename T, typename S>
__global__ void __launch_bounds__(THREADS, 2)
    skinny_gemm_kernel(const __grid_constant__ fl_matvec_problem p, int outputs, int stages) {
    extern __shared__ __align__(128) char shared_bytes[];
    auto *const ring = reinterpret_cast<typename S::Stage *>(shared_bytes);
    const int rows = (int)p.rows, width = (int)p.width, ahead = stages - 1;
    const int slice = warp_index() % S::SLICES, warp_output = warp_index() / S::SLICES * S::WARP_OUTPUTS;
    const WeightStream<S> weights(p);
    const auto fetch_x = [&](int stage, int done) {
        ring[stage].x.template fetch<THREADS>(fl_rows_from(p.x, 0, done), 0, width - done,
                                              [&](int row) { return row < rows; });
    };

    // These weights join the first group of copies. A group is committed even past the end of K, so that each
    // stage is always as many groups old when it is wanted.
#pragma unroll 1
    for (int stage = 0; stage < ahead && stage * S::DEPTH < width; stage++)
        weights.fetch(ring[stage], stage * S::DEPTH);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int stage = 0; stage < ahead; stage++) {
        if (stage * S::DEPTH < width) fetch_x(stage, stage * S::DEPTH);
        commit_copies();
    }

    // The first slice starts from the addend, which then arrives beside x. Sums outside the result are not
    // used, and take the nearest pair: behind branches, the loads would wait for each other.
    Accumulator<S::ROWS, S::WARP_OUTPUTS> own = {};
    if (p.addend.data && slice == 0)
        UNROLLED (r, own.OWN_ROWS)
            UNROLLED (j, own.OWN_COLS / 2) {
                const int row = min(own.row_of(r), rows - 1);
                const int col =
                    min((int)blockIdx.x * S::OUTPUTS + warp_output + own.col_of(2 * j), outputs - 2);
                const float2 pair = unpack_pair<T>(*(const uint32_t *)&pack_at<T, 1>(p.addend, row, col));
                own(r, 2 * j) = pair.x, own(r, 2 * j + 1) = pair.y;
            }

    int stage = 0, spare = ahead;
#pragma unroll 1
    for (int done = 0; done < width; done += S::DEPTH) {
        wait_for_all_but<MAX_STAGES - 2>(ahead - 1);
        __syncthreads();
        if (const int next = done + ahead * S::DEPTH; next < width)
            fetch_x(spare, next), weights.fetch(ring[spare], next);
        else
            admit_next_kernel();
        commit_copies();

        const auto left = operand<LEFT, ALONG_ROWS>(ring[stage].x, 0);
        const auto right = operand<RIGHT, ALONG_ROWS>(ring[stage].weights, warp_output);
        const int first_step = slice * (WARP_DEPTH / 16);
        multiply_add<T, WARP_DEPTH>(
            own, [&](int piece, int step) { return left(piece, first_step + step); },
            [&](int piece, int step) { return right(piece, first_step + step); });
        spare = stage, stage = stage == ahead ? 0 : stage + 1;
    }

    auto &sums = *reinterpret_cast<typename S::Sums *>(shared_bytes);
    __syncthreads();
    UNROLLED (r, own.OWN_ROWS)
        UNROLLED (j, own.OWN_COLS / 2)
            *(float2 *)&sums[slice][own.row_of(r)][warp_output + own.col_of(2 * j)] = {own(r, 2 * j),
                                                                                       own(r, 2 * j + 1)};
    __syncthreads();
    finish<T, S>(p, sums);
}

int64_t blocks_for(const fl_matvec_problem &p, int tile_outputs) {
    return fl_ceil_div(fl_matvec_outputs(&p), p.gated ? tile_outputs / 2 : tile_outputs);
}

// The width of tile at which the busiest SM reads the fewest rows, of weights and of x.
int best_outputs(const fl_matvec_problem &p, const Gpu &gpu) {
    const auto reads = [&](int outputs) {
        return fl_ceil_div(blocks_for(p, outputs), gpu.sm_count) * (outputs + p.rows);
    };
    int best = MIN_OUTPUTS;
    for (int outputs = 2 * MIN_OUTPUTS; outputs <= MAX_OUTPUTS; outputs *= 2)
        if (reads(outputs) < reads(best)) best = outputs;
    return best;
}

// The shared memory for a block's ring.
int ring_bytes(const Gpu &gpu, int64_t blocks, int stage_bytes) {
    const int whole = gpu.shared_bytes - STATIC_SHARED_BYTES;
    // Blocks that take turns share an SM in pairs, so that one streams while the other starts or ends. Others
    // take it whole, which spreads them evenly however the previous kernel's blocks leave.
    const int share = blocks > gpu.sm_count ? whole / 2 - STATIC_SHARED_BYTES : whole;
    return share / stage_bytes > MIN_STAGES ? share : whole;
}

template <int ROWS, int OUTPUTS = MIN_OUTPUTS>
fl_status run(const fl_call *call, const fl_matvec_problem &p, int tile_outputs) {
    if constexpr (OUTPUTS < MAX_OUTPUTS)
        if (tile_outputs > OUTPUTS) return run<ROWS, 2 * OUTPUTS>(call, p, tile_outputs);
    using S = Shape<ROWS, OUTPUTS>;
    constexpr int STAGE_BYTES = sizeof(typename S::Stage);
    const int64_t blocks = blocks_for(p, OUTPUTS);
    const int stages = (int)fl_min(ring_bytes(gpu_of(call), blocks, STAGE_BYTES) / STAGE_BYTES, MAX_STAGES);
    const int bytes = (int)fl_max(stages * STAGE_BYTES, sizeof(typename S::Sums));
    return with_half_type(p.x.dtype, [&](auto type) {
        return launch(call, skinny_gemm_kernel<decltype(type), S>, {blocks, dim3(THREADS), bytes, EARLY}, p,
                      (int)fl_matvec_outputs(&p), stages);
    });
}

} // namespace

bool suits_skinny_gemm(const fl_call *call, const fl_matvec_problem &p) {
    constexpr int MOST_NEEDED = MIN_STAGES * sizeof(Shape<MAX_ROWS, 32>::Stage); // of any shape
    if (p.addend.data && (p.activates || !is_aligned(p.addend) || fl_matvec_outputs(&p) % 2)) return false;
    return p.rows <= MAX_ROWS && !p.gain.data && !p.tail.residual.data &&
           MOST_NEEDED + STATIC_SHARED_BYTES <= gpu_of(call).shared_bytes;
}

fl_status skinny_gemm(const fl_call *call, const fl_matvec_problem &p) {
    const int outputs = best_outputs(p, gpu_of(call));
    return p.rows <= MAX_ROWS / 2 ? run<MAX_ROWS / 2>(call, p, outputs) : run<MAX_ROWS>(call, p, outputs);
}

} // namespace fl
