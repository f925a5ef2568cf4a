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
//
// Packed weights pass through the ring as they are stored. Each thread then decodes what it fetched into one
// of two tiles, rounded as if they had been expanded.
#include "cuda/decode/matvec.cuh"
#include "cuda/packed.cuh"
#include "cuda/tile.cuh"

namespace fl {
namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS, WARP_DEPTH = 32;
constexpr int MAX_ROWS = 64, MIN_OUTPUTS = 16, MAX_OUTPUTS = 128;
constexpr int MAX_PACKED_ROWS =
    2 * MAX_ROWS; // a launch for each MAX_ROWS. A third would cost more than expanding.
constexpr int MIN_STAGES = 2, MAX_STAGES = 8;

constexpr int RUN = 32; // a thread's packed weights in a stage

struct PackedStage {
    uint4 codes[2][THREADS];  // four bits fill only the first
    uint32_t scales[THREADS]; // the aligned word that holds it
    float group_scales[THREADS];
};

template <int ROWS_, int OUTPUTS_, bool PACKED_>
struct Shape {
    static constexpr int ROWS = ROWS_, OUTPUTS = OUTPUTS_;
    static constexpr bool PACKED = PACKED_;
    static constexpr int WARP_OUTPUTS = OUTPUTS < 32 ? OUTPUTS : 32;
    static constexpr int SLICES = WARPS / (OUTPUTS / WARP_OUTPUTS); // warps that share outputs, and split K
    static constexpr int DEPTH = SLICES * WARP_DEPTH;

    using Weights = Tile<OUTPUTS, DEPTH>; // if gated, half are of gate, and then the same rows of up

    struct Stage {
        std::conditional_t<PACKED, PackedStage, Weights> weights;
        Tile<ROWS, DEPTH> x;
    };

    // It precedes the ring.
    struct Decoded {
        Weights tiles[2];
        FourBits::Table table;
    };
    static constexpr int DECODED_BYTES = PACKED ? sizeof(Decoded) : 0;

    // They take the place of all that. The padding keeps four rows in different banks.
    using Sums = float[SLICES][ROWS][OUTPUTS + 8];
};

// Where a row of the block's tile of weights comes from. `row` is past the part's end if nowhere.
struct Source {
    const fl_weights &part;
    int number, row;

    FL_DEVICE bool exists() const { return row < part.outputs; }

    template <typename T>
    FL_DEVICE float bias() const {
        return exists() && part.bias.data ? load<T, 1>(part.bias, 0, row)[0] : 0;
    }
};

template <int OUTPUTS>
FL_DEVICE Source source_of(const fl_matvec_problem &p, int index) {
    constexpr int HALF = OUTPUTS / 2;
    if (p.gated) return {p.parts[index / HALF], index / HALF, (int)blockIdx.x * HALF + index % HALF};
    int part = 0, row = blockIdx.x * OUTPUTS + index;
    while (part + 1 < p.part_count && row >= p.parts[part].outputs) row -= (int)p.parts[part++].outputs;
    return {p.parts[part], part, row};
}

// copy_async for weights. A stage can be as little as 32 bytes of a row, so L2 is asked for more.
FL_DEVICE void stream_pack(uint32_t to, const void *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

// A thread's share of each stage's weights: one pack of every STEP-th row.
template <typename S>
struct FloatStream {
    static constexpr int PACKS = S::DEPTH / WIDE, STEP = THREADS / PACKS, COUNT = S::OUTPUTS / STEP;
    const int row = threadIdx.x / PACKS, col = threadIdx.x % PACKS * WIDE;
    const uint16_t *starts[COUNT];
    int ends[COUNT]; // the `done` from which a pack lies outside the weights

    FL_DEVICE FloatStream(const fl_matvec_problem &p, void *) {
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

    FL_DEVICE const typename S::Weights &tile(const typename S::Stage &stage, int) const {
        return stage.weights;
    }
};

// A thread's share of each stage's packed weights: one run of one row. Eight lanes take two runs from each of
// four rows, which are whole sectors of memory, and different banks of the tile.
template <typename T, typename S>
struct PackedStream {
    static constexpr int PAIRS = S::DEPTH / (2 * RUN);
    static_assert(S::OUTPUTS * S::DEPTH == THREADS * RUN);
    const int row = threadIdx.x / 8 / PAIRS * 4 + threadIdx.x / 2 % 4;
    const int col = (threadIdx.x / 8 % PAIRS * 2 + threadIdx.x % 2) * RUN;
    const Source source;
    const fl_packed &w = source.part.packed;
    const int end, scale_bytes = fl_float_bytes(w.scales.dtype); // `end` as in FloatStream
    const bool is_4bit;
    typename S::Decoded &decoded;

    FL_DEVICE PackedStream(const fl_matvec_problem &p, void *shared)
        : source(source_of<S::OUTPUTS>(p, row)), end(source.exists() ? (int)p.width - col : 0),
          is_4bit(fl_is_4bit(&p.parts[0].packed)), decoded(*(typename S::Decoded *)shared) {
        decoded.table.fill(p.parts[0].packed);
        __syncthreads();
    }

    FL_DEVICE void fetch(typename S::Stage &stage, int done) const {
        if (done >= end) return;
        PackedStage &to = stage.weights;
        const int64_t block = fl_block_index(&w, source.row, done + col), byte = block * scale_bytes;
        const uint8_t *codes = w.codes + (fl_code_index(&w, source.row, done + col) >> is_4bit);
        stream_pack(shared_address(&to.codes[0][threadIdx.x]), codes, true);
        if (!is_4bit) stream_pack(shared_address(&to.codes[1][threadIdx.x]), codes + 16, true);
        copy_word_async(&to.scales[threadIdx.x], (const char *)w.scales.data + (byte & ~3),
                        (byte & 3) + scale_bytes);
        if (w.scale_table)
            copy_word_async(&to.group_scales[threadIdx.x], w.group_scales + (uint64_t)block / FL_SCALE_GROUP,
                            4);
    }

    // After the thread's own copies have landed. The tile is complete after a barrier.
    FL_DEVICE const typename S::Weights &tile(const typename S::Stage &stage, int done) const {
        auto &tile = decoded.tiles[done / S::DEPTH % 2];
        const auto write = [&](auto format, const auto &table, float scale) {
            using Format = decltype(format);
            uint4 codes[Format::WORDS];
            UNROLLED (i, Format::WORDS) codes[i] = stage.weights.codes[i][threadIdx.x];
            UNROLLED (i, RUN / WIDE)
                *(Pack<T, WIDE> *)tile.pointer_to(row, col + i * WIDE) =
                    pack<T>(Format::decode(table, (const uint32_t *)codes + i * Format::WORDS, scale));
        };
        if (done >= end) {
            UNROLLED (i, RUN / WIDE) *(uint4 *)tile.pointer_to(row, col + i * WIDE) = {};
            return tile;
        }
        const int shift = (int)fl_block_index(&w, source.row, done + col) * scale_bytes % 4u * 8;
        const float scale = decode_scale(w, stage.weights.scales[threadIdx.x] >> shift,
                                         stage.weights.group_scales[threadIdx.x]);
        if (is_4bit)
            write(FourBits{}, decoded.table, scale);
        else
            write(EightBits{}, EightBits::Table{}, scale);
        return tile;
    }
};

// wait_for_older_copies, for a count of at most MOST that is not a constant.
template <int MOST>
FL_DEVICE void wait_for_all_but(int newest) {
    if constexpr (MOST > 0)
        if (newest < MOST) return wait_for_all_but<MOST - 1>(newest);
    wait_for_older_copies<MOST>();
}

template <typename T, typename S>
FL_DEVICE void finish(const fl_matvec_problem &p, const Adapters &adapters, const typename S::Sums &sums) {
    constexpr int HALF = S::OUTPUTS / 2;
    const int cols = p.gated ? HALF : S::OUTPUTS, index = threadIdx.x % cols;
    const Source source = source_of<S::OUTPUTS>(p, index);
    if (!source.exists()) return;
    const Source up = source_of<S::OUTPUTS>(p, p.gated ? index + HALF : index);
    const float bias = source.bias<T>(), up_bias = p.gated ? up.bias<T>() : 0;
    const auto total = [&](int row, int col, const Source &from, float sum) {
        UNROLLED (slice, S::SLICES) sum += sums[slice][row][col];
        return S::PACKED ? sum + adapters.term(p, from.number, row, from.row) : sum;
    };
#pragma unroll 2
    for (int row = threadIdx.x / cols; row < (int)p.rows; row += THREADS / cols) {
        float y = total(row, index, source, bias);
        if (p.activates) y = activated(p.function, y);
        if (p.gated) y *= total(row, index + HALF, up, up_bias);
        store<T>(p.y, row, blockIdx.x * cols + index, Vec<1>{y});
    }
}

template <typename T, typename S>
__global__ void __launch_bounds__(THREADS, 2)
    skinny_gemm_kernel(const __grid_constant__ fl_matvec_problem p, const __grid_constant__ Adapters adapters,
                       int outputs, int stages) {
    extern __shared__ __align__(128) char shared_bytes[];
    auto *const ring = reinterpret_cast<typename S::Stage *>(shared_bytes + S::DECODED_BYTES);
    const int rows = (int)p.rows, width = (int)p.width, ahead = stages - 1;
    const int slice = warp_index() % S::SLICES, warp_output = warp_index() / S::SLICES * S::WARP_OUTPUTS;
    const std::conditional_t<S::PACKED, PackedStream<T, S>, FloatStream<S>> weights(p, shared_bytes);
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
        const auto &tile = weights.tile(ring[stage], done);
        __syncthreads();
        if (const int next = done + ahead * S::DEPTH; next < width)
            fetch_x(spare, next), weights.fetch(ring[spare], next);
        else
            admit_next_kernel();
        commit_copies();

        const auto left = operand<LEFT, ALONG_ROWS>(ring[stage].x, 0);
        const auto right = operand<RIGHT, ALONG_ROWS>(tile, warp_output);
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
    finish<T, S>(p, adapters, sums);
}

int64_t blocks_for(const fl_matvec_problem &p, int tile_outputs) {
    return fl_ceil_div(fl_matvec_outputs(&p), p.gated ? tile_outputs / 2 : tile_outputs);
}

template <typename S>
constexpr int LEAST_BYTES = S::DECODED_BYTES + MIN_STAGES * sizeof(typename S::Stage) + STATIC_SHARED_BYTES;

// A packed tile has a run for each thread, and must leave room for the ring.
int fewest_outputs(const fl_matvec_problem &p, const Gpu &gpu) {
    if (!is_packed(p)) return MIN_OUTPUTS;
    return p.rows <= MAX_ROWS / 2 || LEAST_BYTES<Shape<MAX_ROWS, 32, true>> <= gpu.shared_bytes ? 32 : 64;
}

// The width of tile at which the busiest SM reads the fewest rows, of weights and of x.
int best_outputs(const fl_matvec_problem &p, const Gpu &gpu) {
    const auto reads = [&](int outputs) {
        return fl_ceil_div(blocks_for(p, outputs), gpu.sm_count) * (outputs + p.rows);
    };
    int best = fewest_outputs(p, gpu);
    for (int outputs = 2 * best; outputs <= MAX_OUTPUTS; outputs *= 2)
        if (reads(outputs) < reads(best)) best = outputs;
    return best;
}

template <typename S>
int stages_for(const Gpu &gpu, int64_t blocks) {
    const auto within = [](int bytes) { return (bytes - S::DECODED_BYTES) / (int)sizeof(typename S::Stage); };
    const int whole = gpu.shared_bytes - STATIC_SHARED_BYTES;
    // Blocks that take turns share an SM in pairs, so that one streams while the other starts or ends. Others
    // take it whole, which spreads them evenly however the previous kernel's blocks leave.
    const int shared = within(blocks > gpu.sm_count ? whole / 2 - STATIC_SHARED_BYTES : whole);
    return (int)fl_min(shared > MIN_STAGES ? shared : within(whole), MAX_STAGES);
}

template <int ROWS, bool PACKED, int OUTPUTS = PACKED ? 32 : MIN_OUTPUTS>
fl_status run(const fl_call *call, const fl_matvec_problem &p, const Adapters &adapters, int tile_outputs) {
    if constexpr (OUTPUTS < MAX_OUTPUTS)
        if (tile_outputs > OUTPUTS) return run<ROWS, PACKED, 2 * OUTPUTS>(call, p, adapters, tile_outputs);
    using S = Shape<ROWS, OUTPUTS, PACKED>;
    const int64_t blocks = blocks_for(p, OUTPUTS);
    const int stages = stages_for<S>(gpu_of(call), blocks);
    const int bytes =
        (int)fl_max(S::DECODED_BYTES + stages * sizeof(typename S::Stage), sizeof(typename S::Sums));
    return with_half_type(p.x.dtype, [&](auto type) {
        return launch(call, skinny_gemm_kernel<decltype(type), S>, {blocks, dim3(THREADS), bytes, EARLY}, p,
                      adapters, (int)fl_matvec_outputs(&p), stages);
    });
}

template <bool PACKED>
fl_status run_rows(const fl_call *call, fl_matvec_problem p, Adapters adapters, int64_t first) {
    p.rows = fl_min(p.rows - first, MAX_ROWS);
    for (fl_rows *operand : {&p.x, &p.y, &p.addend}) *operand = fl_rows_from(*operand, first, 0);
    if (adapters.t) adapters.t += first * adapters.ranks;
    const int outputs = best_outputs(p, gpu_of(call));
    return p.rows <= MAX_ROWS / 2 ? run<MAX_ROWS / 2, PACKED>(call, p, adapters, outputs)
                                  : run<MAX_ROWS, PACKED>(call, p, adapters, outputs);
}

} // namespace

bool suits_skinny_gemm(const fl_call *call, const fl_matvec_problem &p) {
    if (p.addend.data && (p.activates || !is_aligned(p.addend) || fl_matvec_outputs(&p) % 2)) return false;
    for (int i = 0; is_packed(p) && i < p.part_count; i++)
        if (!has_whole_runs(p.parts[i].packed, RUN)) return false;
    // Of any shape that can be chosen.
    const int bytes =
        is_packed(p) ? LEAST_BYTES<Shape<MAX_ROWS, 64, true>> : LEAST_BYTES<Shape<MAX_ROWS, 32, false>>;
    return p.rows <= (is_packed(p) ? MAX_PACKED_ROWS : MAX_ROWS) && !p.gain.data && !p.tail.residual.data &&
           bytes <= gpu_of(call).shared_bytes;
}

fl_status skinny_gemm(const fl_call *call, const fl_matvec_problem &p, const Adapters &adapters) {
    for (int64_t first = 0; first < p.rows; first += MAX_ROWS)
        FL_TRY((is_packed(p) ? run_rows<true> : run_rows<false>)(call, p, adapters, first));
    return FL_OK;
}

} // namespace fl
