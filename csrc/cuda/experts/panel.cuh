// The grouped GEMMs keep both operands in shared memory as square panels, each laid out as its matrix is
// stored. So one loader serves every operand in every orientation, and only the reader knows which it has.
#pragma once

#include "cuda/experts/grouped.cuh"

namespace fl {

constexpr int PANEL = 64;
using Panel = Tile<PANEL, PANEL>;

FL_DEVICE int steps_over(int64_t depth) { return ((unsigned)depth + PANEL - 1) / PANEL; }

// A warpgroup fills a panel in turns. In each, a thread has one pack, TURN_ROWS below its last.
constexpr int TURN_ROWS = WARPGROUP / Panel::CHUNKS, TURNS = PANEL / TURN_ROWS;

FL_DEVICE int own_panel_row() { return threadIdx.x % WARPGROUP / Panel::CHUNKS; }
FL_DEVICE int own_panel_col() { return threadIdx.x % Panel::CHUNKS * WIDE; }

FL_DEVICE uint32_t own_pack(const Panel &panel, int turn) {
    return panel.at(own_panel_row(), own_panel_col()).plus(TURN_ROWS * turn, 0);
}

// Finds a pair's token by a multiplication. A division would cost more than the rest of a copy.
class Tokens {
    unsigned reciprocal, shift = 0;

  public:
    explicit Tokens(const fl_plan &plan) {
        const int64_t top_k = fl_max(plan.top_k, 1);
        while (int64_t{1} << shift < top_k) shift++;
        reciprocal = (unsigned)fl_ceil_div(int64_t{1} << (31 + shift), top_k); // exact for 31 bits of pair
    }

    FL_DEVICE unsigned of(unsigned pair) const { return __umulhi(2 * pair, reciprocal) >> shift; }
};

FL_DEVICE bool gathers(const fl_grouped_matmul_problem &p) {
    return p.terms[0].a.by_token || p.terms[1].a.by_token;
}

FL_DEVICE bool gathers(const fl_grouped_outer_problem &p) { return p.a.by_token || p.b.by_token; }

// The rows of the plan from `first` on, as the rows of panels. Those from `end` on are zeros, whatever lies
// there: another expert's NaN must not reach this one.
class PanelRows {
    int row, spare_rows; // the thread's first, and how many follow from there
    unsigned pairs[TURNS];

  public:
    // This only asks for the pairs, so a loop can do that a step before it needs them.
    FL_DEVICE PanelRows(const fl_plan &plan, int first, int end, bool gathers)
        : row(first + own_panel_row()), spare_rows(end - row) {
        UNROLLED (i, TURNS)
            pairs[i] =
                gathers && plan.pairs && TURN_ROWS * i < spare_rows ? (plan.pairs + row)[TURN_ROWS * i] : 0;
    }

    // Starts filling a panel with the columns from `col` on. Those from `cols` on are zeros.
    FL_DEVICE void fetch(Panel *panel, const fl_routed &x, const Tokens &tokens, int col, int cols) const {
        col += own_panel_col();
        const char *top = (const char *)((const uint16_t *)x.matrix.data + col);
        UNROLLED (i, TURNS) {
            const unsigned token = tokens.of(pairs[i]), source = x.by_token ? token : row + TURN_ROWS * i;
            copy_async(own_pack(*panel, i), top + source * (2 * x.matrix.stride),
                       TURN_ROWS * i < spare_rows && col < cols);
        }
    }
};

} // namespace fl
