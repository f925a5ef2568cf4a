// RoPE as an epilogue of Hopper's GEMM. Heads have 64 or 128 channels, so a thread's partner channels are
// four lanes away, or in its own next pack.
#include "cuda/sm90/matmul.cuh"

namespace fl::sm90 {
namespace gemm {

template <typename T, typename Table>
struct Rotate {
    int rows, cols, rotated_cols, seq, dim;
    fl_rows c, bias;
    fl_heads cos, sin;

    struct Angles {
        Pack<Table, WIDE> cos[2], sin[2]; // of the even packs, and of the odd
    };

    FL_DEVICE Angles fetch(int row, int col) const {
        const unsigned token = min(row, rows - 1), batch = token / seq, position = token - batch * seq;
        const auto of = [&](fl_heads table, int i) {
            const Table *first =
                (Table *)table.data + batch * table.batch_stride + position * table.seq_stride;
            return *(const Pack<Table, WIDE> *)(first + ((col + 64 * i) & (dim - 1)));
        };
        return {{of(cos, 0), of(cos, 1)}, {of(sin, 0), of(sin, 1)}};
    }

    FL_DEVICE void operator()(int row, int col, Part<T> sums, Angles angles) const {
        if (bias.data)
            UNROLLED (i, PANELS) sums[i] = biased(sums[i], bias, col + 64 * i, cols);
        const Line<T> out(c, row, col, rows, cols);
        UNROLLED (i, PANELS) {
            Pack<T, WIDE> partner = dim == 64 ? sums[i] : sums[i ^ 1];
            for (uint32_t &word : partner.words) word = __shfl_xor_sync(ALL_LANES, word, dim == 64 ? 4 : 0);
            const Vec<WIDE> other = unpack(partner), cosines = unpack(angles.cos[i % 2]),
                            sines = unpack(angles.sin[i % 2]);
            const float sign = (col + 64 * i) & dim / 2 ? 1 : -1;
            Vec<WIDE> x = unpack(sums[i]);
            UNROLLED (j, WIDE) x[j] = x[j] * cosines[j] + other[j] * (sign * sines[j]);
            out.store(i, col + 64 * i < rotated_cols ? pack<T>(x) : sums[i]);
        }
    }
};

} // namespace gemm

fl_status matmul_rope(const fl_call *call, const fl_matmul_rope_problem &problem) {
    const fl_matmul_problem &p = problem.gemm;
    const fl_rope_problem &rope = problem.rope;
    const int rotated_cols = (int)((rope.q_heads + rope.k_heads) * rope.dim);
    const auto run = [&](auto type, auto table_type) {
        const gemm::Rotate<decltype(type), decltype(table_type)> epilogue = {
            (int)p.m, (int)p.n, rotated_cols, (int)rope.seq, (int)rope.dim, p.c, p.bias, rope.cos, rope.sin};
        return gemm::run<decltype(type), true>(call, epilogue, p);
    };
    return with_half_type(p.c.dtype, [&](auto type) {
        return rope.cos.dtype == FL_FLOAT32 ? run(type, float{}) : run(type, type);
    });
}

} // namespace fl::sm90
