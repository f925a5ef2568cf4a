// grouped_matmul for decoding, where an expert has a few rows and reading its weights is all the cost.
//
// A block takes 64 columns of up to 16 rows. Its warps take turns along the depth, and their sums are added
// in a fixed order. Weights go from memory to registers, and are the instruction's left side, so that rows
// come in eights.
//
// The order of a sum is free, and so is that of the columns. So a lane need not hold the weights that mma
// names: it holds a square of 8 adjacent columns by 8 adjacent terms, which is eight packs in either
// orientation, and the same 8 terms of two rows of a.
#include "cuda/experts/grouped.cuh"

namespace fl {
namespace {

constexpr int ROWS = 16, COLS = 64, WARPS = 8, THREADS = 32 * WARPS;
constexpr int RUN = 32; // packed weights along a row that must share a scale: 16 bytes of 4-bit codes

using Tiles = Tiling<ROWS, COLS>;
using Sums = Accumulator<COLS, ROWS>; // its row r is the lane's column r, and its columns are the rows of a

// A pack for each column.
template <typename T>
struct Square {
    Pack<T, WIDE> packs[WIDE];

    FL_DEVICE Square transposed() const {
        Square t;
        UNROLLED (i, WIDE)
            UNROLLED (j, WIDE / 2)
                t.packs[i].words[j] = __byte_perm(packs[2 * j].words[i / 2], packs[2 * j + 1].words[i / 2],
                                                  i % 2 ? 0x7632 : 0x5410);
        return t;
    }
};

// A pack of each of a lane's rows of a.
template <typename T>
struct Inputs {
    Pack<T, WIDE> packs[ROWS / 8];
};

// Those rows. Any that the job lacks are zeros.
template <typename T>
class Rows {
    const Pack<T, WIDE> *starts[ROWS / 8];

  public:
    FL_DEVICE Rows(const fl_plan &plan, const fl_routed &a, const Job &job) {
        UNROLLED (j, ROWS / 8) {
            const int row = job.first + 8 * j + lane_index() / 4;
            starts[j] =
                row < job.end ? &pack_at<T, WIDE>(a.matrix, fl_source_row(&plan, a, row), 0) : nullptr;
        }
    }

    FL_DEVICE Inputs<T> at(int k, int depth) const {
        Inputs<T> x = {};
        UNROLLED (j, ROWS / 8)
            if (starts[j] && k < depth) x.packs[j] = starts[j][k / WIDE];
        return x;
    }
};

// column(i) is a pack of the square.
template <typename T, typename Column>
FL_DEVICE void add_square(Sums &sums, const Inputs<T> &x, Column column) {
    UNROLLED (piece, COLS / 16) {
        const Pack<T, WIDE> b[] = {column(2 * piece), column(2 * piece + 1)};
        UNROLLED (step, 2) {
            Fragment left;
            UNROLLED (i, 4) left.r[i] = b[i % 2].words[2 * step + i / 2];
            UNROLLED (j, ROWS / 8)
                mma<T>(sums.pieces[piece][j], left, x.packs[j].words[2 * step],
                       x.packs[j].words[2 * step + 1]);
        }
    }
}

// A warp reads as little as 64 bytes of a row, and its neighbours the rest, so L2 is asked for more. That
// saves Qwen3-30B's experts 4% on an H100. Twice the loads in flight cost 5 to 10%, and prefetching gains
// nothing.
template <typename T>
FL_DEVICE Pack<T, WIDE> load_weights(const Pack<T, WIDE> &from) {
    Pack<T, WIDE> x;
    asm volatile("ld.global.cs.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                 : "l"(&from));
    return x;
}

// Found anew at each use, or the addresses of eight columns' scales would be hoisted and spilled.
FL_DEVICE int first_own_col(const fl_grouped_matmul_problem &p, const Job &job) {
    return Tiles::col_of(p, job.col, fresh_thread_index() % 32 / 4 * WIDE);
}

template <typename T>
FL_DEVICE void add_term(Sums &sums, const fl_grouped_matmul_problem &p, const fl_grouped_term &term,
                        const Job &job) {
    constexpr int STEP = 4 * WIDE;
    const Rows<T> a(p.plan, term.a, job);
    const int64_t first_row = StoredWeights(term, p.n, job.expert).first_row;
    const int col = first_own_col(p, job), depth = (int)term.k;
#pragma unroll 1
    for (int first = warp_index() * STEP; first < depth; first += WARPS * STEP) {
        const int k = first + lane_index() % 4 * WIDE;
        const int2 at = stored_place(term, k, col);
        Square<T> b = {};
        if (k < depth && col < p.n)
            UNROLLED (i, WIDE)
                b.packs[i] = load_weights(pack_at<T, WIDE>(term.b, first_row + at.x + i, at.y));
        const Inputs<T> x = a.at(k, depth);
        if (!term.b_transposed) b = b.transposed();
        add_square(sums, x, [&](int i) { return b.packs[i]; });
    }
}

// A lane reads 16 bytes of codes from each of its columns, which make two or four squares.
template <typename T, typename Format>
FL_DEVICE void add_packed_term(Sums &sums, const fl_grouped_matmul_problem &p, const Job &job,
                               const typename Format::Table &table) {
    constexpr int SQUARES = 4 / Format::WORDS, OWN = SQUARES * WIDE, STEP = 4 * OWN;
    static_assert(RUN % OWN == 0, "a lane's codes of a column have one scale");
    const fl_grouped_term &term = p.terms[0];
    const fl_packed &w = term.packed;
    const Rows<T> a(p.plan, term.a, job);
    const int depth = (int)term.k;
#pragma unroll 1
    for (int first = warp_index() * STEP; first < depth; first += WARPS * STEP) {
        // Past an edge, a lane repeats the last weights. They meet zeros, or their sums are not stored.
        const int k = first + lane_index() % 4 * OWN, stored_k = min(k, depth - OWN);
        const int col = min(first_own_col(p, job), (int)p.n - WIDE);
        const auto row = [&](int i) { return job.expert * p.n + col + i; };
        const auto *from =
            (const Pack<T, WIDE> *)w.codes + (uint64_t)fl_code_index(&w, row(0), stored_k) / OWN;
        const Vec<WIDE> scales = Format::template scales<WIDE>(w, row, stored_k); // last, they would spill
        Pack<T, WIDE> codes[WIDE];
        UNROLLED (i, WIDE) codes[i] = load_streaming(from + i * (depth / OWN), true);
        UNROLLED (square, SQUARES)
            add_square(sums, a.at(k + square * WIDE, depth), [&](int i) {
                return pack<T>(Format::decode(table, codes[i].words + square * Format::WORDS, scales[i]));
            });
    }
}

template <typename T, typename Format>
__global__ void __launch_bounds__(THREADS, 2)
    matvec_kernel(const __grid_constant__ fl_grouped_matmul_problem p) {
    __shared__ __align__(16) float of_warp[WARPS][ROWS][COLS + 4];
    __shared__ float biases[COLS];
    __shared__ typename Format::Table table;
    table.fill(p.terms[0].packed);
    __syncthreads();
    follow_previous_kernel();
    const Job job = Tiles::job(p, blockIdx.x);
    if (!job.exists()) return;

    const int bias_col = Tiles::col_of(p, job.col, threadIdx.x % COLS);
    const float bias = p.bias.data && bias_col < p.n ? load_any<1>(p.bias, job.expert, bias_col)[0] : 0;
    Sums sums = {};
    if constexpr (IS_PACKED<Format>) add_packed_term<T, Format>(sums, p, job, table);
#pragma unroll 1
    for (int term = IS_PACKED<Format>; term < 2; term++)
        if (p.terms[term].k) add_term<T>(sums, p, p.terms[term], job);

    UNROLLED (c, sums.OWN_COLS)
        *(Pack<float, WIDE> *)&of_warp[warp_index()][sums.col_of(c)][lane_index() / 4 * WIDE] =
            pack<float>(tabulate<WIDE>([&](int r) { return sums(r, c); }));
    if (threadIdx.x < COLS) biases[threadIdx.x] = bias;
    __syncthreads();

    const auto total = [&](int row, int col) {
        Vec<1> sum = {biases[col]};
        UNROLLED (warp, WARPS) sum[0] += of_warp[warp][row][col];
        return pack<T>(sum);
    };
    const int col = threadIdx.x % COLS;
#pragma unroll 1
    for (int row = threadIdx.x / COLS; row < job.end - job.first; row += THREADS / COLS) {
        if (!p.activated.data && job.col + col < p.n)
            pack_at<T, 1>(p.c, job.first + row, job.col + col) = total(row, col);
        if (p.activated.data && col < COLS / 2)
            with_formula<T>(p.gate, [&](auto formula) {
                store_gated<T, 1>(p, job, formula, job.first + row, job.col / 2 + col, [&](int side) {
                    return total(row, side_col<1>(formula, side, col, COLS / 2));
                });
            });
    }
}

} // namespace

// It serves while the average expert fits in one tile. Codes must run along the depth, as in a forward pass.
bool suits_grouped_matvec(const fl_grouped_matmul_problem &p) {
    const fl_grouped_term &term = p.terms[0];
    if (term.packed.codes && !(term.b_transposed && has_whole_runs(term.packed, RUN))) return false;
    return fl_pair_count(&p.plan) <= ROWS * p.plan.experts;
}

fl_status grouped_matvec(const fl_call *call, const fl_grouped_matmul_problem &p) {
    return with_operands(p, [&](auto type, auto format) {
        const Grid grid = {Tiles::most_jobs(p), dim3(THREADS), 0, EARLY};
        return launch(call, matvec_kernel<decltype(type), decltype(format)>, grid, p);
    });
}

} // namespace fl
