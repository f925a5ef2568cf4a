// The GEMM for a step that waits for the host. It takes the GPU a little longer than cuBLASLt's, but
// takes the host half as long to launch, and sums all its terms in that one launch.
//
// A block makes one tile: two warpgroups sum 64 rows each, and one more warp feeds them.
#include "cuda/gemm/matmul.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fl::sm90 {
namespace {

constexpr int ROWS = 128, DEPTH = 64, GROUPS = ROWS / 64, THREADS = GROUPS * WARPGROUP + 32;

// A weight's gradient is wide and shallow: its tiles are wide, and two share an SM, so that one is
// stored while the other is summed. The other GEMMs have few tiles, and need stages enough to cover the
// latency of the weights.
constexpr int tile_cols(bool a_transposed) { return a_transposed ? 128 : 64; }

// DEPTH terms of one side, for SPAN rows or columns of the result.
template <int SPAN, Reduction REDUCTION>
struct Slab {
    static constexpr bool ALONG = REDUCTION == ALONG_ROWS;
    std::conditional_t<ALONG, Tile<SPAN, DEPTH>, Tile<DEPTH, SPAN>> tile;

    static fl_status map(const fl_call *call, fl_rows x, int64_t span, int64_t k, TensorMap *to) {
        return map_matrix(call, x, ALONG ? span : k, ALONG ? k : span, ALONG ? SPAN : DEPTH, to);
    }

    FL_DEVICE void load(const TensorMap &map, int first, int k, Barrier &landed) {
        tile.load(map, {0, 0, ALONG ? first : k}, landed, ALONG ? k : first);
    }

    FL_DEVICE auto operand(int first = 0) const {
        if constexpr (ALONG)
            return tile.rows(first);
        else
            return tile.columns(first);
    }
};

template <bool A_TRANSPOSED, bool B_TRANSPOSED>
struct Shared {
    static constexpr int COLS = tile_cols(A_TRANSPOSED), STAGES = A_TRANSPOSED ? 3 : 8;
    using Left = Slab<ROWS, A_TRANSPOSED ? DOWN_COLUMNS : ALONG_ROWS>;
    using Right = Slab<COLS, B_TRANSPOSED ? ALONG_ROWS : DOWN_COLUMNS>;
    struct {
        Left a;
        Right b;
    } stages[STAGES];
    Ring<STAGES, BY_WARPS> ring;
};

struct Arguments {
    struct {
        TensorMap a, b;
    } terms[FL_MAX_TERMS];
    int steps[FL_MAX_TERMS], total_steps;
    int rows, cols, tiles_down;
    fl_rows c, bias, addend;
};

// Like adjacent_pack, without the rounding.
template <int COLS>
FL_DEVICE Vec<WIDE> adjacent_sums(const Accumulator<16, COLS> &x, int r, int j) {
    Vec<WIDE> own;
    UNROLLED (odd, 2) {
        uint32_t words[4];
        UNROLLED (i, 4) words[i] = __float_as_uint(x(r, 8 * j + 2 * i + odd));
        trade_words(words, lane_index());
        UNROLLED (i, 4) own[2 * i + odd] = __uint_as_float(words[i]);
    }
    return own;
}

template <int COLS>
FL_DEVICE void store_sums(const Arguments &p, const Accumulator<16, COLS> &sums, int first_row,
                          int first_col) {
    UNROLLED (r, sums.OWN_ROWS)
        UNROLLED (j, COLS / 32) {
            const int row = first_row + sums.row_of(r), col = first_col + 32 * j + lane_index() % 4 * WIDE;
            Vec<WIDE> x = adjacent_sums(sums, r, j);
            if (row >= p.rows || col >= p.cols) continue;
            const Vec<WIDE> bias = p.bias.data ? load_any<WIDE>(p.bias, 0, col) : Vec<WIDE>{};
            const Vec<WIDE> addend = p.addend.data ? load_any<WIDE>(p.addend, row, col) : Vec<WIDE>{};
            UNROLLED (i, WIDE) x[i] += bias[i] + addend[i];
            store_any(p.c, row, col, x);
        }
}

template <typename T, typename S>
__global__ void __launch_bounds__(THREADS, 2) small_matmul_kernel(const __grid_constant__ Arguments p) {
    auto &shared = shared_memory<S>();
    const int row = blockIdx.x % p.tiles_down * ROWS, col = blockIdx.x / p.tiles_down * S::COLS;
    if (threadIdx.x == 0) shared.ring.init(GROUPS);
    begin_pipeline();

    const int group = warpgroup_index();
    if (group == GROUPS) {
        if (!elect_one()) return;
        unsigned item = 0;
#pragma unroll 1
        for (int term = 0; term < FL_MAX_TERMS; term++)
            for (int k = 0; k < p.steps[term] * DEPTH; k += DEPTH, item++) {
                auto &stage = shared.stages[item % S::STAGES];
                Barrier &landed = shared.ring.full[item % S::STAGES];
                shared.ring.empty[item % S::STAGES].wait(item / S::STAGES - 1);
                landed.arrive_expecting(sizeof stage);
                stage.a.load(p.terms[term].a, row, k, landed);
                stage.b.load(p.terms[term].b, col, k, landed);
            }
    } else {
        Accumulator<16, S::COLS> sums = {};
#pragma unroll 1
        for (unsigned item = 0; item < p.total_steps; item++) {
            const auto &stage = shared.stages[item % S::STAGES];
            shared.ring.wait(item);
            start_wgmma<T, DEPTH>(sums, stage.a.operand(64 * group), stage.b.operand(), item > 0);
            wait_for_wgmma<1>();
            if (item > 0) shared.ring.release(item - 1);
        }
        wait_for_wgmma<0>(sums);
        store_sums(p, sums, row + 16 * warp_index(), col);
    }
}

int64_t tiles_of(const fl_matmul_problem &p) {
    return fl_ceil_div(p.m, ROWS) * fl_ceil_div(p.n, tile_cols(p.terms[0].a_transposed));
}

template <typename T, typename S>
fl_status run(const fl_call *call, const fl_matmul_problem &p) {
    Arguments a = {{}, {}, 0, (int)p.m, (int)p.n, (int)fl_ceil_div(p.m, ROWS), p.c, p.bias, p.addend};
    for (int i = 0; i < fl_term_count(&p); i++) {
        const fl_term t = p.terms[i];
        FL_TRY(S::Left::map(call, t.a, p.m, t.k, &a.terms[i].a));
        FL_TRY(S::Right::map(call, t.b, p.n, t.k, &a.terms[i].b));
        a.total_steps += a.steps[i] = (int)fl_ceil_div(t.k, DEPTH);
    }
    return launch(call, small_matmul_kernel<T, S>, {tiles_of(p), dim3(THREADS), sizeof(S), EARLY, 0}, a);
}

} // namespace

int64_t small_matmul_rounds(const fl_call *call, const fl_matmul_problem &p) {
    return fl_ceil_div(tiles_of(p), gpu_of(call).sm_count);
}

fl_status small_matmul(const fl_call *call, const fl_matmul_problem &p) {
    const fl_term first = p.terms[0];
    return with_half_type(first.a.dtype, [&](auto type) {
        using T = decltype(type);
        if (first.a_transposed) return run<T, Shared<true, false>>(call, p);
        return first.b_transposed ? run<T, Shared<false, true>>(call, p)
                                  : run<T, Shared<false, false>>(call, p);
    });
}

} // namespace fl::sm90
