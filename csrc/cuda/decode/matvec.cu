// The GEMMs of a decode step: up to eight rows of x against weights that are read once, with the norm
// before them and the bias, activation and residual after them. skinny_gemm.cu takes more rows, or wider
// ones.
//
// A block keeps all of x in shared memory, and streams tiles of 16 weight rows through a ring, COLS columns
// at a time. Its warps split those columns, and the tensor cores take the weights as their left side. A tile
// is two strips of 8 rows: neighbours, or the same rows of gate and up.
//
// Memory must stay busy from one kernel to the next. So a block fills its ring before it waits for the
// previous kernel, and lets the next one start shortly before its own end: if it has little to do, before it
// has even begun. Half of the warps fetch weights and the others x, because a thread's copies complete in
// order.
//
// Every block prepares all of x for itself, since a kernel between two of these would leave memory idle. The
// EXTENDED instance has the rarer steps, the previous half's tail and LayerNorm, so the other pays nothing.
#include "cuda/decode/matvec.cuh"

#include "cuda/tile.cuh"

namespace fl {
namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS, FETCHERS = THREADS / 2;
constexpr int STRIP = 8, MAX_ROWS = 8;
constexpr int WARP_COLS = 64, COLS = WARPS * WARP_COLS;
constexpr int STAGES = 4;
// A step of Llama-3.2-1B on an H100 takes 1 to 3% longer if the MLP's last GEMM has a lead of 4 or 12,
// and 6% longer if gate and up have one block.
// Prefetching further stages into L2, before the wait or after it, gains 1% at best on an H200.
constexpr int LEAD = 6;       // the next kernel may start when this many stages are left
constexpr int MAX_BLOCKS = 2; // on an SM

// The rows of x follow, and then those that there are of the norm's weight, its bias and the tail's weight.
struct Shared {
    Tile<STRIP, COLS> ring[STAGES][2];
    float sums[WARPS][MAX_ROWS][2 * STRIP]; // before the first tile, the EXTENDED steps' partial sums
    float squares[WARPS];
};

// Zeros fill the last warp's columns, and one more pack keeps eight rows in different banks.
__host__ __device__ int x_stride(const fl_matvec_problem &p) {
    return (int)fl_round_up(p.width, WARP_COLS) + WIDE;
}

__host__ __device__ int tail_gain_row(const fl_matvec_problem &p) {
    return (int)p.rows + !!p.gain.data + !!p.norm_bias.data;
}

int64_t shared_bytes_for(const fl_matvec_problem &p) {
    return sizeof(Shared) + (tail_gain_row(p) + !!p.tail.gain.data) * x_stride(p) * 2;
}

struct Strip {
    int part, first; // the weights, and their first row
    int col;         // of y
};

FL_DEVICE Strip strip_of(const fl_matvec_problem &p, int tile, int half) {
    if (p.gated) return {half, tile * STRIP, tile * STRIP};
    Strip strip = {0, (2 * tile + half) * STRIP, (2 * tile + half) * STRIP};
    while (strip.part + 1 < p.part_count && strip.first >= p.parts[strip.part].outputs)
        strip.first -= (int)p.parts[strip.part++].outputs;
    return strip;
}

// ptxas before 13.4 miscompiles a copy with a cache hint, however the policy is made, if it can split the
// shared address into a register plus a uniform one: the SASS reads `[R+UR0], desc[UR1]`, an illegal
// instruction. So the address takes an XOR with a zero that, for all ptxas knows, differs among threads.
FL_DEVICE const Tile<STRIP, COLS> *opaque(const Tile<STRIP, COLS> *stage, int positive) {
    const int zero = (positive | (int)threadIdx.x) >> 31;
    return (const Tile<STRIP, COLS> *)__cvta_shared_to_generic(shared_address(stage) ^ zero);
}

// copy_async for what is read once. It is the first to leave L2, where activations and keys then stay.
// `to` must come from an `opaque` stage.
FL_DEVICE void stream_async(uint32_t to, const void *from, bool wanted) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0), "l"(policy)
                 : "memory");
}

// The block's weights, in the order in which it uses them.
struct Stream {
    int tile = blockIdx.x, col = 0;

    // Commits a group even past the end, so that each stage is always as many groups old when it is wanted.
    FL_DEVICE void fetch_next(const fl_matvec_problem &p, int tiles, Tile<STRIP, COLS> (&stage)[2]) {
        if (threadIdx.x >= FETCHERS) return;
        if (tile < tiles)
            UNROLLED (half, 2) {
                const Strip strip = strip_of(p, tile, half);
                const fl_weights &part = p.parts[strip.part];
                const fl_rows rest = {(uint16_t *)part.weight.data + col, part.weight.stride,
                                      part.weight.dtype};
                const int outputs = (int)part.outputs, cols = (int)p.width - col;
                opaque(stage, tiles)[half].for_each_chunk<FETCHERS>(
                    rest, strip.first, [&](int row, int chunk_col, uint32_t to, const uint16_t *from) {
                        stream_async(to, from, row < outputs && chunk_col < cols);
                    });
            }
        commit_copies();
        col += COLS;
        if (col >= p.width) col = 0, tile += gridDim.x;
    }

    // Earlier kernels still run, and whatever they ask of memory queues behind this. Gate and up start beside
    // attention, which is all latency, so they keep one stage in flight; that saves 3% of such a step. The
    // GEMMs that add the residual keep two. Those of q, k and v are short and due next, and do not wait.
    FL_DEVICE void fill(const fl_matvec_problem &p, int tiles, bool prepares_x, Shared &shared) {
        if (threadIdx.x >= FETCHERS) return;
#pragma unroll 1
        for (auto &stage : shared.ring) {
            if (p.activates)
                wait_for_older_copies<0>();
            else if (!prepares_x)
                wait_for_older_copies<1>();
            fetch_next(p, tiles, stage);
        }
    }
};

FL_DEVICE void fetch_row(const fl_matvec_problem &p, fl_rows from, int row, uint16_t *to) {
    if (threadIdx.x < FETCHERS) return;
    const uint16_t *global = (const uint16_t *)from.data + row * from.stride;
    for (int col = (threadIdx.x - FETCHERS) * WIDE; col < x_stride(p); col += (THREADS - FETCHERS) * WIDE)
        copy_async(shared_address(to + col), global + col, col < p.width);
}

// A thread's packs of x, which it alone changes. The warps are shared out among the rows.
struct RowShare {
    int warps, row, first, end;

    FL_DEVICE explicit RowShare(const fl_matvec_problem &p)
        : warps(WARPS / (int)p.rows), row(warp_index() / warps), first(threadIdx.x % (32 * warps) * WIDE),
          end(row < (int)p.rows ? (int)p.width : 0) {}

    FL_DEVICE int step() const { return 32 * warps * WIDE; }

    // Of term(element) over the row. The whole block calls it, each time with other `partials`.
    template <typename T, typename Term>
    FL_DEVICE float mean(const fl_matvec_problem &p, fl_rows x, float *partials, Term term) const {
        float sum = 0;
        for (int col = first; col < end; col += step()) {
            const Vec<WIDE> values = load<T, WIDE>(x, row, col);
            UNROLLED (i, WIDE) sum += term(values[i]);
        }
        partials[warp_index()] = reduce_lanes(sum, 32, Sum{});
        __syncthreads();
        sum = 0;
        UNROLLED (warp, WARPS)
            if (warp >= row * warps && warp < (row + 1) * warps) sum += partials[warp];
        return __fdividef(sum, (int)p.width);
    }
};

// The norm, in place.
template <typename T, bool EXTENDED>
FL_DEVICE void normalise(const fl_matvec_problem &p, fl_rows x, Shared &shared) {
    const RowShare own(p);
    const int rows = (int)p.rows;
    const float mean =
        EXTENDED && p.centered ? own.mean<T>(p, x, shared.sums[0][0], [](float a) { return a; }) : 0;
    const float rstd =
        rsqrtf(own.mean<T>(p, x, shared.squares, [&](float a) { return (a - mean) * (a - mean); }) + p.eps);
    for (int col = own.first; col < own.end; col += own.step()) {
        Vec<WIDE> values = load<T, WIDE>(x, own.row, col);
        const Vec<WIDE> gain = load<T, WIDE>(x, rows, col);
        UNROLLED (i, WIDE) values[i] = (values[i] - mean) * (rstd * (gain[i] + p.gain_offset));
        if (EXTENDED && p.norm_bias.data) {
            const Vec<WIDE> bias = load<T, WIDE>(x, rows + 1, col);
            UNROLLED (i, WIDE) values[i] += bias[i];
        }
        store<T>(x, own.row, col, values);
    }
}

// The tail, in place; the first block also stores its sum. The residual comes through registers: one more row
// of shared memory would, at a width of 2048, keep a third block off the SM and so from its prefetch.
template <typename T>
struct Tail {
    RowShare own;
    Pack<T, WIDE> ahead[2]; // all that a thread has of one row of up to 4096

    FL_DEVICE explicit Tail(const fl_matvec_problem &p) : own(p) {
        UNROLLED (i, 2) ahead[i] = residual(p, own.first + i * own.step());
    }

    FL_DEVICE Pack<T, WIDE> residual(const fl_matvec_problem &p, int col) const {
        return col < own.end ? pack_at<T, WIDE>(p.tail.residual, own.row, col) : Pack<T, WIDE>{};
    }

    FL_DEVICE void run(const fl_matvec_problem &p, fl_rows x, Shared &shared) {
        const fl_matvec_tail &tail = p.tail;
        float factor = tail.scale;
        if (tail.gain.data)
            factor *= rsqrtf(own.mean<T>(p, x, shared.sums[1][0], [](float a) { return a * a; }) + tail.eps);
#pragma unroll 1
        for (int col = own.first; col < own.end; col += own.step()) {
            Vec<WIDE> sum = unpack(ahead[0]), branch = load<T, WIDE>(x, own.row, col);
            ahead[0] = ahead[1], ahead[1] = residual(p, col + 2 * own.step());
            if (tail.gain.data) {
                const Vec<WIDE> gain = load<T, WIDE>(x, tail_gain_row(p), col);
                UNROLLED (i, WIDE) branch[i] *= gain[i] + tail.gain_offset;
            }
            UNROLLED (i, WIDE) sum[i] += factor * branch[i];
            store<T>(x, own.row, col, sum);
            if (blockIdx.x == 0) store<T>(tail.sum, own.row, col, sum);
        }
    }
};

// One element of a tile's result, for each thread that fetches no weights. Its operands are asked for before
// the tile's GEMMs, and so have arrived by their end.
template <typename T>
struct Result {
    int row, index, col; // `index` counts within the tile
    bool exists;
    T bias = {}, addend = {};

    FL_DEVICE Result(const fl_matvec_problem &p, int tile) {
        row = (threadIdx.x - FETCHERS) / (2 * STRIP), index = threadIdx.x % (2 * STRIP);
        const Strip strip = strip_of(p, tile, index / STRIP);
        const fl_weights &part = p.parts[strip.part];
        const int output = strip.first + index % STRIP;
        col = strip.col + index % STRIP, exists = row < p.rows && output < part.outputs;
        if (exists && part.bias.data) bias = pack_at<T, 1>(part.bias, 0, output).element;
        if (exists && p.addend.data) addend = pack_at<T, 1>(p.addend, row, col).element;
    }

    FL_DEVICE void finish(const fl_matvec_problem &p, const Shared &shared) const {
        float y = bias;
        UNROLLED (warp, WARPS) y += shared.sums[warp][row][index];
        const float up = __shfl_down_sync(ALL_LANES, y, STRIP);
        if (p.activates) y = activated(p.function, y) * (p.gated ? up : 1);
        if (exists && !(p.gated && index >= STRIP)) store<T>(p.y, row, col, Vec<1>{y + float(addend)});
    }
};

static_assert(WARPS >= MAX_ROWS, "each row has a warp to norm it");
static_assert(THREADS - FETCHERS == MAX_ROWS * 2 * STRIP, "a thread finishes one element");

template <typename T, bool EXTENDED>
__global__ void __launch_bounds__(THREADS, 3)
    matvec_kernel(const __grid_constant__ fl_matvec_problem p, int tiles) {
    extern __shared__ __align__(128) char shared_bytes[];
    Shared &shared = *reinterpret_cast<Shared *>(shared_bytes);
    uint16_t *x = reinterpret_cast<uint16_t *>(&shared + 1);
    const int stride = x_stride(p), rows = (int)p.rows, width = (int)p.width;
    const bool finishes = threadIdx.x >= FETCHERS;

    Stream stream;
    if (p.gain.data) fetch_row(p, p.gain, 0, x + rows * stride);
    if (EXTENDED && p.norm_bias.data) fetch_row(p, p.norm_bias, 0, x + (rows + 1) * stride);
    if (EXTENDED && p.tail.gain.data) fetch_row(p, p.tail.gain, 0, x + tail_gain_row(p) * stride);
    stream.fill(p, tiles, EXTENDED || p.gain.data, shared);
    int left = (int)(fl_ceil_div(tiles - blockIdx.x, gridDim.x) * fl_ceil_div(width, COLS)); // stages
    if (!finishes && left <= LEAD) admit_next_kernel();

    wait_for_previous_kernel();
    for (int row = 0; row < rows; row++) fetch_row(p, p.x, row, x + row * stride);
    const auto wait_for_x = [&] {
        if (finishes) wait_for_own_copies();
        if (EXTENDED || p.gain.data) __syncthreads();
    };
    if (EXTENDED && p.tail.residual.data) {
        Tail<T> tail(p);
        wait_for_x();
        tail.run(p, {x, stride, p.x.dtype}, shared);
    } else {
        wait_for_x();
    }
    if (p.gain.data) normalise<T, EXTENDED>(p, {x, stride, p.x.dtype}, shared);

    // Lanes past the last row of x repeat it, and their sums are not used.
    const int warp = warp_index(), lane = lane_index(), warp_col = warp * WARP_COLS;
    const uint32_t *pairs = (const uint32_t *)(x + min(lane / 4, rows - 1) * stride + warp_col) + lane % 4;
    int stage = 0;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Result<T> result(p, tile);
        float sums[4] = {};
        for (int col = 0; col < width; col += COLS, stage = (stage + 1) % STAGES) {
            if (left-- <= LEAD) admit_next_kernel();
            wait_for_older_copies<STAGES - 1>();
            __syncthreads();
            const auto weights = operand<LEFT, ALONG_ROWS>(shared.ring[stage][0], 0); // both strips
            if (col + warp_col < width)
                UNROLLED (step, WARP_COLS / 16)
                    mma<T>(sums, weights(0, warp_col / 16 + step), pairs[col / 2 + 8 * step],
                           pairs[col / 2 + 8 * step + 4]);
            if (col + COLS >= width)
                UNROLLED (i, 4) shared.sums[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * STRIP] = sums[i];
            __syncthreads();
            stream.fetch_next(p, tiles, shared.ring[stage]);
        }
        if (finishes) result.finish(p, shared);
    }
}

bool can_keep_x(const fl_call *call, const fl_matvec_problem &p) {
    bool can = p.rows <= MAX_ROWS && shared_bytes_for(p) + STATIC_SHARED_BYTES <= gpu_of(call).shared_bytes;
    for (int i = 0; i + 1 < p.part_count; i++) can &= p.gated || p.parts[i].outputs % STRIP == 0;
    return can;
}

} // namespace

bool suits_matvec(const fl_call *call, const fl_matvec_problem *p) {
    bool has_packs = p->x.dtype != FL_FLOAT32 && p->width % WIDE == 0 &&
                     all_aligned(p->x, p->gain, p->norm_bias, p->tail.residual, p->tail.sum, p->tail.gain);
    for (int i = 0; i < p->part_count; i++) has_packs &= is_aligned(p->parts[i].weight);
    return has_packs && (can_keep_x(call, *p) || suits_skinny_gemm(call, *p));
}

fl_status matvec(const fl_call *call, const fl_matvec_problem *p) {
    FL_TRY(fl_reserve(call, 0, nullptr, nullptr));
    if (!can_keep_x(call, *p)) return skinny_gemm(call, *p);
    const int64_t tiles = fl_ceil_div(fl_matvec_outputs(p), p->gated ? STRIP : 2 * STRIP);
    const Gpu gpu = gpu_of(call);
    const int64_t fit = gpu.shared_bytes / (shared_bytes_for(*p) + STATIC_SHARED_BYTES);
    // The fewest blocks that finish in the fewest rounds.
    const int64_t blocks = fl_ceil_div(tiles, fl_ceil_div(tiles, fl_min(fit, MAX_BLOCKS) * gpu.sm_count));
    const bool is_extended = p->tail.residual.data || p->centered || p->norm_bias.data;
    return with_half_type(p->x.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(call, is_extended ? matvec_kernel<T, true> : matvec_kernel<T, false>,
                      {blocks, dim3(THREADS), (int)shared_bytes_for(*p), EARLY}, *p, (int)tiles);
    });
}

} // namespace fl
