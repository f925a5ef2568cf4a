// grouped_matmul for every GPU from sm_80 on, and the choice among its kernels.
//
// The second term is more steps of the same loop, and the sums start from the bias, so c is rounded once.
// Packed weights wait in registers while one stage is multiplied, and are then expanded into the other.
#include "cuda/experts/block.cuh"

namespace fl {
namespace grouped {
namespace {

template <typename Format>
struct Shared {
    Buffers buffers;
    float bias[SIDE];
    typename Format::Table table;
};

// A thread's packs in the panel of an expert's b that starts at (k, col).
struct Packs {
    int64_t first_row;
    int col, spare_rows;

    FL_DEVICE Packs(const fl_grouped_term &term, int64_t n, int expert, int k, int first_col) {
        const StoredWeights b(term, n, expert);
        const int2 corner = stored_place(term, k, first_col);
        const int own_row = corner.x + own_panel_row();
        first_row = b.first_row + own_row, col = corner.y + own_panel_col();
        spare_rows = col < b.cols ? b.rows - own_row : 0;
    }

    FL_DEVICE bool exists(int turn) const { return TURN_ROWS * turn < spare_rows; }
    FL_DEVICE int64_t row(int turn) const { return first_row + TURN_ROWS * turn; }

    FL_DEVICE void fetch(Panel &panel, fl_rows b) const {
        const uint16_t *from = (const uint16_t *)b.data + first_row * b.stride + col;
        UNROLLED (i, TURNS) copy_async(own_pack(panel, i), from, exists(i)), from += TURN_ROWS * b.stride;
    }
};

// Those packs as they are stored. One that does not exist repeats the first, and expands to zeros.
template <typename Format>
struct Codes {
    struct alignas(4 * Format::WORDS) Words {
        uint32_t words[Format::WORDS];
    } codes[TURNS];
    Vec<TURNS> scales;

    FL_DEVICE void fetch(const fl_packed &w, const Packs &packs) {
        if (!packs.exists(0)) return;
        const auto row = [&](int i) { return packs.row(packs.exists(i) ? i : 0); };
        UNROLLED (i, TURNS)
            codes[i] = ((const Words *)w.codes)[(uint64_t)fl_code_index(&w, row(i), packs.col) / WIDE];
        scales = Format::template scales<TURNS>(w, row, packs.col);
    }

    template <typename T>
    FL_DEVICE void expand(Panel &panel, const Packs &packs, const typename Format::Table &table) const {
        UNROLLED (i, TURNS) {
            Pack<T, WIDE> weights = {};
            if (packs.exists(i)) weights = pack<T>(Format::decode(table, codes[i].words, scales[i]));
            *(Pack<T, WIDE> *)__cvta_shared_to_generic(own_pack(panel, i)) = weights;
        }
    }
};

template <>
struct Codes<Unpacked> {};

template <typename T, typename Format>
__global__ void __launch_bounds__(THREADS, BLOCKS_ON_SM)
    matmul_kernel(const __grid_constant__ fl_grouped_matmul_problem p, const Tokens tokens) {
    auto &shared = shared_memory<Shared<Format>>();
    follow_previous_kernel();
    const Job job = Tiles::job(p, blockIdx.x);
    if (!job.exists()) return;

    const int rows = job.end - job.first, cols = p.activated.data ? SIDE : (int)p.n - job.col;
    const int own = warpgroup_index(), own_col = Tiles::col_of(p, job.col, own * PANEL);
    const PanelRows a(p.plan, job.first + own * PANEL, job.end, gathers(p));
    if (const int col = Tiles::col_of(p, job.col, threadIdx.x); threadIdx.x < SIDE)
        shared.bias[threadIdx.x] = p.bias.data && col < p.n ? load_any<1>(p.bias, job.expert, col)[0] : 0;
    shared.table.fill(p.terms[0].packed);
    __syncthreads();
    Share share(rows, cols);
    UNROLLED (r, share.sums.OWN_ROWS)
        UNROLLED (c, share.sums.OWN_COLS) share.sums(r, c) = shared.bias[share.col + share.sums.col_of(c)];

    // Each turn of the loop fetches step `next` while it multiplies the step before.
    const int first_steps = steps_over(p.terms[0].k), steps = first_steps + steps_over(p.terms[1].k);
#pragma unroll 1
    for (int next = 0; next <= steps; next++) {
        const bool is_second = next >= first_steps;
        const fl_grouped_term &term = p.terms[is_second];
        const int k = (is_second ? next - first_steps : next) * PANEL;
        const Packs b(term, p.n, job.expert, k, own_col);
        Stage &coming = shared.buffers.stages[next % 2], &ready = shared.buffers.stages[1 - next % 2];
        [[maybe_unused]] Codes<Format> codes;

        wait_for_copies();
        if (next < steps) {
            a.fetch(&coming.a[own], term.a, tokens, k, (int)term.k);
            if (!IS_PACKED<Format> || is_second)
                b.fetch(coming.b[own], term.b);
            else if constexpr (IS_PACKED<Format>)
                codes.fetch(p.terms[0].packed, b);
        }
        if (next > 0) {
            if (p.terms[next > first_steps].b_transposed)
                share.add<T, ALONG_ROWS, ALONG_ROWS>(ready);
            else
                share.add<T, ALONG_ROWS, DOWN_COLUMNS>(ready);
        }
        if constexpr (IS_PACKED<Format>)
            if (!is_second) codes.template expand<T>(coming.b[own], b, shared.table);
    }
    Tile<SIDE, SIDE> &tile = share.result<T>(shared.buffers);
    if (!p.activated.data) return tile.flush<THREADS>(fl_rows_from(p.c, job.first, job.col), 0, rows, cols);
    with_formula<T>(p.gate, [&](auto formula) {
        const int result = own_panel_col();
#pragma unroll 1
        for (int row = threadIdx.x / Panel::CHUNKS; row < rows; row += THREADS / Panel::CHUNKS)
            store_gated<T, WIDE>(p, job, formula, job.first + row, job.col / 2 + result, [&](int side) {
                return *(Pack<T, WIDE> *)tile.pointer_to(row, side_col<WIDE>(formula, side, result, PANEL));
            });
    });
}

fl_status multiply(const fl_call *call, const fl_grouped_matmul_problem &p) {
    return with_operands(p, [&](auto type, auto format) {
        using Format = decltype(format);
        const Grid grid = {Tiles::most_jobs(p), dim3(THREADS), sizeof(Shared<Format>), EARLY};
        return launch(call, matmul_kernel<decltype(type), Format>, grid, p, Tokens(p.plan));
    });
}

} // namespace
} // namespace grouped

fl_status grouped_matmul(const fl_call *call, const fl_grouped_matmul_problem *p) {
    unsigned *counter;
    FL_TRY(reserve_counter(call, &counter));
    const bool has_few_rows = suits_grouped_matvec(*p);
#ifdef FL_HOPPER
    // Most of Hopper's wider tile would be idle in LoRA's down projection.
    if (sm90::can_run(*p) && prefers_hopper(call, !has_few_rows && p->n > grouped::SIDE))
        return sm90::grouped_matmul(call, *p, counter);
#endif
    return has_few_rows ? grouped_matvec(call, *p) : grouped::multiply(call, *p);
}

} // namespace fl
