// Float32 gradients that several blocks add to. They are kept as the 16 x 8 pieces of accumulators, so that
// each atomic of a warp covers adjacent addresses, and a last kernel rounds them into rows.
#pragma once

#include "cuda/tile.cuh"

namespace fl {

template <int DIM>
struct GradientSums {
    static constexpr int ROW_MULTIPLE = 32, PIECE = 16 * 8;
    float *data; // [batch x heads, padded_rows / 16, DIM / 8, PIECE]
    int padded_rows;

    size_t bytes(int64_t heads) const { return heads * padded_rows * DIM * sizeof(float); }

    // `head` counts over the batch.
    FL_DEVICE float *piece_at(int head, int row, int col) const {
        return data + ((int64_t)head * padded_rows + row) * DIM + col / 8 * PIECE;
    }

    // A piece is four floats from each lane. From sm_90 on, one atomic adds all four.
    static FL_DEVICE int slot(int lane, int i) {
#if __CUDA_ARCH__ >= 900
        return 4 * lane + i;
#else
        return lane + 32 * i;
#endif
    }

    template <int ROWS, int COLS>
    FL_DEVICE void add(const Accumulator<ROWS, COLS> &x, int head, int row, int col) const {
        static_assert(ROW_MULTIPLE % ROWS == 0, "a warp's rows lie wholly inside or outside");
        if (row >= padded_rows) return;
        float *first = piece_at(head, row, col) + slot(lane_index(), 0);
        UNROLLED (i, ROWS / 16)
            UNROLLED (j, COLS / 8) {
                float *to = first + 16 * i * DIM + j * PIECE;
                const float *v = x.pieces[i][j];
#if __CUDA_ARCH__ >= 900
                asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v[0]), "f"(v[1]),
                             "f"(v[2]), "f"(v[3]));
#else
                UNROLLED (e, 4)
                    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to + slot(0, e)), "f"(v[e]));
#endif
            }
    }
};

struct Extent {
    int batch, rows, heads, dim;
};

// A block takes 16 rows of a head. A thread takes what four lanes held of a piece: 8 columns of two rows.
template <typename T, int DIM>
__global__ void __launch_bounds__(DIM) round_sums_kernel(const GradientSums<DIM> sums, const fl_heads out,
                                                         const Extent extent, const float scale) {
    const unsigned strips = sums.padded_rows / 16, head = blockIdx.x / strips,
                   first_row = blockIdx.x % strips * 16;
    const int row = threadIdx.x / (DIM / 8), col = threadIdx.x % (DIM / 8) * 8;
    if (col >= extent.dim) return;

    const float *piece = sums.piece_at(head, first_row, col) + sums.slot(4 * row, 0);
    const bool by_lane = sums.slot(0, 1) == 1;
    Vec<4> runs[4];
    UNROLLED (i, 4)
        runs[i] = unpack(*(const Pack<float, 4> *)(piece + (by_lane ? sums.slot(i, 0) : sums.slot(0, i))));

    const fl_rows matrix = fl_head_rows(out, head / extent.heads, head % extent.heads);
    UNROLLED (lower, 2) {
        Vec<8> values;
        UNROLLED (c, 8) {
            const int lane = c / 2, i = 2 * lower + c % 2;
            values[c] = scale * (by_lane ? runs[lane][i] : runs[i][lane]);
        }
        if (const int at = first_row + row + 8 * lower; at < extent.rows) store<T>(matrix, at, col, values);
    }
}

template <typename T, int DIM>
fl_status round_sums(const fl_call *call, GradientSums<DIM> sums, fl_heads out, Extent extent, float scale) {
    const int64_t blocks = (int64_t)extent.batch * extent.heads * (sums.padded_rows / 16);
    return launch(call, round_sums_kernel<T, DIM>, {blocks, dim3(DIM)}, sums, out, extent, scale);
}

} // namespace fl
