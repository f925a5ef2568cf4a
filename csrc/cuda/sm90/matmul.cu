// Hopper's GEMM with the plainest epilogues: a bias and an addend.
#include "cuda/sm90/matmul.cuh"

namespace fl::sm90 {

// The next kernel touches nothing before its own wait, so it may be admitted before this kernel's.
__global__ void reset_kernel(unsigned *counter) {
    admit_next_kernel(), wait_for_previous_kernel();
    *counter = 0;
}

fl_status reset_counter(const fl_call *call, unsigned *counter) {
    return launch(call, reset_kernel, {1, dim3(1), 0, EARLY}, counter);
}

namespace gemm {

// A band's left side should stay in the half of L2 that is near each SM. With fewer than eight
// jobs down, those that run together would share too little. But if the whole right side stays there, a low
// band is better: memory is faster when whole rows of the result are written together.
constexpr int64_t BAND_BYTES = 16 << 20;

int64_t tallest_band(const Problem &p) {
    const int64_t fitting = BAND_BYTES / (2 * sizeof(Tile<TILE_ROWS, DEPTH>) * p.total_steps);
    return p.jobs_across <= fitting ? 2 : fl_max(8, fitting);
}

fl_status prepare(const fl_call *call, const fl_matmul_problem &left, const fl_matmul_problem *right,
                  Problem *p) {
    const auto map_right = [&](fl_term t, TensorMap *to) {
        return t.b_transposed ? map_matrix(call, t.b, left.n, t.k, HALF, to)
                              : map_matrix(call, t.b, t.k, left.n, DEPTH, to);
    };
    *p = {};
    for (int i = 0; i < fl_term_count(&left); i++) {
        const fl_term t = left.terms[i];
        FL_TRY(map_matrix(call, t.a, left.m, t.k, TILE_ROWS, &p->terms[i].a));
        FL_TRY(map_right(t, &p->terms[i].b[0]));
        p->terms[i].b[1] = p->terms[i].b[0];
        if (right) FL_TRY(map_right(right->terms[i], &p->terms[i].b[1]));
        p->total_steps += p->steps[i] = (int)fl_ceil_div(t.k, DEPTH);
    }
    p->job_cols = right ? HALF : TILE_COLS;
    p->jobs_down = (int)fl_ceil_div(left.m, 2 * TILE_ROWS);
    p->jobs_across = (int)fl_ceil_div(left.n, p->job_cols);
    const int64_t tallest = tallest_band(*p);
    p->band = (int)fl_ceil_div(p->jobs_down, fl_ceil_div(p->jobs_down, tallest));

    if (p->jobs_down * p->jobs_across <= gpu_of(call).sm_count) return FL_OK; // two rounds
    p->jobs_taken = (int *)((char *)left.scratch + EPILOGUE_SCRATCH_BYTES);
    return reset_counter(call, (unsigned *)p->jobs_taken);
}

template <typename T>
struct Store {
    int rows, cols;
    fl_rows c, bias, addend;

    FL_DEVICE Part<T> fetch(int row, int col) const { return Line<T>(addend, row, col, rows, cols).load(); }

    FL_DEVICE void operator()(int row, int col, Part<T> sums, Part<T> addends) const {
        if (bias.data)
            UNROLLED (i, PANELS) sums[i] = biased(sums[i], bias, col + 64 * i, cols);
        if (addend.data)
            UNROLLED (i, PANELS) sums[i] = sums[i] + addends[i];
        const Line<T> out(c, row, col, rows, cols);
        UNROLLED (i, PANELS) out.store(i, sums[i]);
    }
};

// c and the addend are float32. A Line takes them as twice as many 16-bit columns, two packs for each of the
// sums'.
template <typename T>
struct AddToFloat32 {
    int rows, cols;
    fl_rows c, addend;

    struct Addends {
        Part<T> halves[2];
    };

    FL_DEVICE Line<T> line(fl_rows x, int row, int narrow_col) const {
        return {{x.data, 2 * x.stride, x.dtype}, row, narrow_col, rows, 2 * cols};
    }

    FL_DEVICE Addends fetch(int row, int col) const {
        Addends in;
        UNROLLED (i, PANELS)
            UNROLLED (half, 2) in.halves[half][i] = line(addend, row, 2 * col + WIDE * half).load(2 * i);
        return in;
    }

    friend FL_DEVICE void prefetch_inputs(const AddToFloat32 &self, int row, int col) {
        UNROLLED (half, 2) self.line(self.addend, row, col / 64 * 128 + TILE_COLS * half).prefetch();
    }

    FL_DEVICE void operator()(int row, int col, Part<T> sums, Addends in) const {
        UNROLLED (i, PANELS) {
            const Vec<WIDE> sum = unpack(sums[i]);
            UNROLLED (half, 2) {
                Pack<T, WIDE> out = in.halves[half][i];
                UNROLLED (j, 4)
                    out.words[j] = __float_as_uint(__uint_as_float(out.words[j]) + sum[4 * half + j]);
                line(c, row, 2 * col + WIDE * half).store(2 * i, out);
            }
        }
    }
};

} // namespace gemm

fl_status matmul(const fl_call *call, const fl_matmul_problem &p) {
    if (p.c.dtype == FL_FLOAT32)
        return with_half_type(p.terms[0].a.dtype, [&](auto type) {
            using T = decltype(type);
            return gemm::run<T, true>(call, gemm::AddToFloat32<T>{(int)p.m, (int)p.n, p.c, p.addend}, p);
        });
    return gemm::with_form(p, [&](auto type, auto b_transposed) {
        using T = decltype(type);
        const gemm::Store<T> epilogue = {(int)p.m, (int)p.n, p.c, p.bias, p.addend};
        return gemm::run<T, decltype(b_transposed)::value>(call, epilogue, p);
    });
}

} // namespace fl::sm90
