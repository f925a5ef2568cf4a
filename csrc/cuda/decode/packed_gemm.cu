// skinny_gemm.cu for packed weights, which go through a ring as they are stored and are decoded in registers.
//
// Here x, which every block reads from L2, would outweigh a narrow tile of weights. So tiles are wide, and K
// is split among blocks to reach every SM. A second kernel adds their sums in a fixed order, and applies the
// bias, LoRA's term, the activation and the residual.
#include "cuda/decode/byte_table.cuh"
#include "cuda/decode/matvec.cuh"

namespace fl {
namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int STRIP = 32;     // a warp's rows of weights, all of one part. A lane has four adjacent ones.
constexpr int ROW_BYTES = 64; // of each, in a stage
constexpr int PANEL = 16;     // scales of each that are decoded at once
constexpr int MIN_STAGES = 2, MAX_STAGES = 4, MAX_SPLITS = 16;
constexpr int MAX_ROWS = 192; // Each 64 rows decode the weights anew. Past this, expanding them is faster.

template <typename T, typename Format_, int ROWS_>
struct Shape {
    using Format = Format_;
    static constexpr int ROWS = ROWS_, DEPTH = 8 * ROW_BYTES / Format::BITS, RUNS = DEPTH / SCALE_RUN;

    struct Stage {
        uint8_t codes[WARPS][4][STRIP / 4][ROW_BYTES];
        Tile<(ROWS * DEPTH < THREADS * WIDE ? 2 * ROWS : ROWS), DEPTH> x; // at least a pack for each thread
    };

    // The ring follows.
    struct alignas(128) Shared {
        ByteTable<T, Format> table;
        float scales[WARPS][PANEL][STRIP + 4];
    };
};

// The sums are [splits][rows][strips * STRIP].
struct Plan {
    float *sums;
    int first_strip[5]; // of each part, and then their count
    int block_rows, splits, split_depth, stages;

    __host__ FL_DEVICE int strips() const { return first_strip[4]; }

    FL_DEVICE float *at(const fl_matvec_problem &p, int split, int row) const {
        return sums + (split * p.rows + row) * strips() * STRIP;
    }
};

// A warp's weights. Rows past the part's end repeat its last, and their sums are not used.
template <typename S>
struct Strip {
    using Format = typename S::Format;
    const fl_packed &w;
    const int first, last;
    const uint8_t *starts[4];

    FL_DEVICE Strip(const fl_weights &part, int first)
        : w(part.packed), first(first), last((int)part.outputs - 1) {
        UNROLLED (i, 4) {
            const int row = min(first + lane_index() / 4 * 4 + i, last);
            starts[i] = w.codes + fl_code_index(&w, row, 0) * Format::BITS / 8 + lane_index() % 4 * 16;
        }
    }

    // The swizzle keeps half of each of four rows in different banks.
    static FL_DEVICE const uint8_t *in(const typename S::Stage &stage, int i, int byte) {
        return &stage.codes[warp_index()][i][lane_index() / 4][byte ^ (lane_index() & 8) * 4];
    }

    // Columns [col, col + DEPTH), as far as `end`.
    FL_DEVICE void fetch(typename S::Stage &stage, int col, int end) const {
        const int own = lane_index() % 4;
        UNROLLED (i, 4)
            stream_pack(shared_address(in(stage, i, own * 16)), starts[i] + col / (8 / Format::BITS),
                        col + own * S::DEPTH / 4 < end);
    }

    // Those of PANEL runs from `col` on.
    FL_DEVICE void decode_scales(float (&panel)[PANEL][STRIP + 4], int col, int end) const {
        const int lane = fresh_thread_index() % 32, run = lane % PANEL,
                  own_col = min(col + run * SCALE_RUN, end - 1);
        const auto row = [&](int i) { return 32 / PANEL * i + lane / PANEL; };
        const Vec<PANEL> scales =
            Format::template scales<PANEL>(w, [&](int i) { return min(first + row(i), last); }, own_col);
        __syncwarp();
        UNROLLED (i, PANEL) panel[run][row(i)] = scales[i];
        __syncwarp();
    }
};

// Row r of `sums` is the lane's r-th row of weights, and its columns are the rows of x.
template <typename T, typename S>
FL_DEVICE void add_run(Accumulator<STRIP, S::ROWS> &sums, const ByteTable<T, typename S::Format> &table,
                       typename S::Stage &stage, int run, Vec<4> scales) {
    constexpr int OWN = SCALE_RUN / 4, BYTES = OWN * S::Format::BITS / 8; // a lane's share of a row's run
    struct alignas(BYTES) Codes {
        uint32_t words[BYTES / 4];
    } codes[4];
    const int place = run * 4 + lane_index() % 4;
    UNROLLED (i, 4) codes[i] = *(const Codes *)Strip<S>::in(stage, i, place * BYTES);
    Fragment left[2][OWN / 4];
    UNROLLED (piece, 2)
        UNROLLED (step, OWN / 4)
            left[piece][step] = table.fragment(codes[2 * piece].words, codes[2 * piece + 1].words, step);

    UNROLLED (j, S::ROWS / 8) {
        float products[2][4] = {};
        UNROLLED (half, 2) {
            const auto x = stage.x.at(lane_index() / 4, place * OWN + half * WIDE).plus(8 * j, 0);
            const uint4 right = *(const uint4 *)__cvta_shared_to_generic(x);
            UNROLLED (piece, 2) mma<T>(products[piece], left[piece][2 * half], right.x, right.y);
            UNROLLED (piece, 2) mma<T>(products[piece], left[piece][2 * half + 1], right.z, right.w);
        }
        UNROLLED (r, 4)
            UNROLLED (c, 2) sums(r, 2 * j + c) += scales[r] * products[r / 2][r % 2 * 2 + c];
    }
}

template <typename T, typename S>
__global__ void __launch_bounds__(THREADS, 1)
    packed_gemm_kernel(const __grid_constant__ fl_matvec_problem p, const __grid_constant__ Plan plan) {
    extern __shared__ __align__(128) char shared_bytes[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(shared_bytes);
    auto *const ring = reinterpret_cast<typename S::Stage *>(&shared + 1);
    // Neighbouring blocks read the same weights, or the same rows of them.
    const int groups = ((int)p.rows + S::ROWS - 1) / S::ROWS, first_row = blockIdx.x % groups * S::ROWS;
    const int split = blockIdx.x / groups % plan.splits;
    const int strip = blockIdx.x / groups / plan.splits * WARPS + warp_index();
    const int rows = min((int)p.rows - first_row, S::ROWS), ahead = plan.stages - 1;
    const int begin = split * plan.split_depth, end = min(begin + plan.split_depth, (int)p.width);
    int part = 0;
    while (part + 1 < p.part_count && strip >= plan.first_strip[part + 1]) part++;
    const Strip<S> weights(p.parts[part], (strip - plan.first_strip[part]) * STRIP);
    const auto fetch_x = [&](int stage, int col) {
        ring[stage].x.template fetch<THREADS>(fl_rows_from(p.x, first_row, col), 0, end - col,
                                              [&](int row) { return row < rows; });
    };

    // As in skinny_gemm.cu, these weights join the first group of copies.
#pragma unroll 1
    for (int stage = 0; stage < ahead; stage++) weights.fetch(ring[stage], begin + stage * S::DEPTH, end);
    shared.table.fill(weights.w);

    Accumulator<STRIP, S::ROWS> sums = {};
    auto &panel = shared.scales[warp_index()];
    int stage = 0, spare = ahead;
#pragma unroll 1
    for (int col = begin; col < end; col += S::DEPTH) {
        const unsigned run = unsigned(col - begin) / SCALE_RUN % PANEL;
        if (run == 0) weights.decode_scales(panel, col, end);
        if (col == begin) {
            follow_previous_kernel();
#pragma unroll 1
            for (int i = 0; i < ahead; i++) fetch_x(i, begin + i * S::DEPTH), commit_copies();
        }
        wait_for_all_but<MAX_STAGES - 2>(ahead - 1);
        __syncthreads();
        if (const int next = col + ahead * S::DEPTH; next < end)
            fetch_x(spare, next), weights.fetch(ring[spare], next, end);
        commit_copies();
        UNROLLED (i, S::RUNS)
            add_run<T, S>(sums, shared.table, ring[stage], i,
                          unpack(*(const Pack<float, 4> *)&panel[run + i][lane_index() / 4 * 4]));
        spare = stage, stage = stage == ahead ? 0 : stage + 1;
    }

    float *out = plan.at(p, split, first_row) + strip * STRIP + lane_index() / 4 * 4;
    UNROLLED (c, sums.OWN_COLS)
        if (strip < plan.strips() && sums.col_of(c) < rows)
            *(float4 *)(out + sums.col_of(c) * plan.strips() * STRIP) = {sums(0, c), sums(1, c), sums(2, c),
                                                                         sums(3, c)};
    wait_for_own_copies(); // of zeros, if K is shorter than the ring
}

constexpr int FINISHERS = 128, FINISHED_ROWS = 4;

// A thread takes a few rows of one column. Rows past the end repeat the last.
template <typename T>
__global__ void __launch_bounds__(FINISHERS)
    finish_kernel(const __grid_constant__ fl_matvec_problem p, const __grid_constant__ Plan plan,
                  const __grid_constant__ Adapters adapters, int outputs) {
    const int across = (outputs + FINISHERS - 1) / FINISHERS, first = blockIdx.x / across * FINISHED_ROWS;
    const int col = min(blockIdx.x % across * FINISHERS + threadIdx.x, outputs);
    const auto row = [&](int r) { return min(first + r, (int)p.rows - 1); };
    int part = 0, output = col;
    while (!p.gated && part + 1 < p.part_count && output >= p.parts[part].outputs)
        output -= (int)p.parts[part++].outputs;
    admit_next_kernel();
    if (col < outputs) adapters.prefetch(p, part, output), adapters.prefetch(p, p.gated ? 1 : part, output);
    wait_for_previous_kernel();
    if (col == outputs) return;

    const auto total = [&](int part) {
        Vec<FINISHED_ROWS> y = adapters.terms<FINISHED_ROWS>(p, part, first, output);
        const fl_rows bias = p.parts[part].bias;
        const float own_bias = bias.data ? load<T, 1>(bias, 0, output)[0] : 0;
#pragma unroll 4
        for (int split = 0; split < plan.splits; split++)
            UNROLLED (r, FINISHED_ROWS)
                y[r] += plan.at(p, split, row(r))[plan.first_strip[part] * STRIP + output];
        UNROLLED (r, FINISHED_ROWS) y[r] += own_bias;
        return y;
    };
    Vec<FINISHED_ROWS> addend = {};
    if (p.addend.data)
        UNROLLED (r, FINISHED_ROWS) addend[r] = load<T, 1>(p.addend, row(r), col)[0];
    Vec<FINISHED_ROWS> y = total(part);
    const Vec<FINISHED_ROWS> up = p.gated ? total(1) : y;
    UNROLLED (r, FINISHED_ROWS) {
        if (p.activates) y[r] = activated(p.function, y[r]) * (p.gated ? up[r] : 1);
        if (first + r < p.rows) store<T>(p.y, first + r, col, Vec<1>{y[r] + addend[r]});
    }
}

// Calls `body` with a value of the shape that has `rows` in a block.
template <typename T, typename Body>
auto with_shape(const fl_matvec_problem &p, int rows, Body body) {
    const auto with_rows = [&](auto format) {
        using Format = decltype(format);
        if (rows == 16) return body(Shape<T, Format, 16>{});
        return rows == 32 ? body(Shape<T, Format, 32>{}) : body(Shape<T, Format, 64>{});
    };
    return fl_is_4bit(&p.parts[0].packed) ? with_rows(FourBits{}) : with_rows(EightBits{});
}

template <typename S>
int shared_bytes_for(int stages) {
    return sizeof(typename S::Shared) + stages * sizeof(typename S::Stage);
}

int64_t blocks_for(const fl_matvec_problem &p, const Plan &plan, int splits) {
    return fl_ceil_div(p.rows, plan.block_rows) * fl_ceil_div(plan.strips(), WARPS) * splits;
}

// Takes the split at which the busiest SM has least to do.
void choose_split(const fl_matvec_problem &p, const Gpu &gpu, int depth, Plan &plan) {
    constexpr int START = 3; // what a block costs beside its steps
    const int64_t steps = fl_ceil_div(p.width, depth);
    const auto cost = [&](int splits) {
        return fl_ceil_div(blocks_for(p, plan, splits), gpu.sm_count) * (fl_ceil_div(steps, splits) + START);
    };
    int best = 1;
    for (int splits = 2; splits <= MAX_SPLITS; splits++)
        if (cost(splits) < cost(best)) best = splits;
    plan.split_depth = (int)fl_ceil_div(steps, best) * depth;
    plan.splits = (int)fl_ceil_div(p.width, plan.split_depth);
}

// It has too few stages if no shape fits in shared memory.
Plan plan_for(const fl_matvec_problem &p, const Gpu &gpu) {
    Plan plan = {};
    for (int i = 0; i < 4; i++)
        plan.first_strip[i + 1] =
            plan.first_strip[i] + (i < p.part_count ? (int)fl_ceil_div(p.parts[i].outputs, STRIP) : 0);
    const int most_rows = p.rows <= 16 ? 16 : p.rows <= 32 ? 32 : 64;
    for (int rows = most_rows; rows >= 16 && plan.stages < MIN_STAGES; rows /= 2)
        with_shape<half>(p, rows, [&](auto shape) {
            using S = decltype(shape);
            const int room = gpu.shared_bytes - STATIC_SHARED_BYTES - shared_bytes_for<S>(0);
            plan.block_rows = rows,
            plan.stages = (int)fl_min(room / (int)sizeof(typename S::Stage), MAX_STAGES);
            choose_split(p, gpu, S::DEPTH, plan);
        });
    return plan;
}

} // namespace

bool suits_packed_gemm(const fl_call *call, const fl_matvec_problem &p) {
    bool suits = is_packed(p) && p.rows <= MAX_ROWS && !p.gain.data && !p.tail.residual.data;
    for (int i = 0; suits && i < p.part_count; i++) suits = has_whole_runs(p.parts[i].packed, SCALE_RUN);
    return suits && plan_for(p, gpu_of(call)).stages >= MIN_STAGES;
}

size_t packed_gemm_bytes(const fl_call *call, const fl_matvec_problem &p) {
    const Plan plan = plan_for(p, gpu_of(call));
    return plan.splits * p.rows * plan.strips() * STRIP * sizeof(float);
}

fl_status packed_gemm(const fl_call *call, const fl_matvec_problem &p, const Adapters &adapters,
                      float *sums) {
    Plan plan = plan_for(p, gpu_of(call));
    plan.sums = sums;
    return with_half_type(p.x.dtype, [&](auto type) {
        using T = decltype(type);
        FL_TRY(with_shape<T>(p, plan.block_rows, [&](auto shape) {
            using S = decltype(shape);
            const Grid grid = {blocks_for(p, plan, plan.splits), dim3(THREADS),
                               shared_bytes_for<S>(plan.stages), EARLY};
            return launch(call, packed_gemm_kernel<T, S>, grid, p, plan);
        }));
        const int64_t outputs = fl_matvec_outputs(&p);
        const int64_t blocks = fl_ceil_div(outputs, FINISHERS) * fl_ceil_div(p.rows, FINISHED_ROWS);
        return launch(call, finish_kernel<T>, {blocks, dim3(FINISHERS), 0, EARLY}, p, plan, adapters,
                      (int)outputs);
    });
}

} // namespace fl
