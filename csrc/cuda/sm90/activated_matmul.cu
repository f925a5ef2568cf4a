// The activation and its gradients as epilogues of Hopper's product. They round as activation.cu does.
#include "cuda/activation.cuh"
#include "cuda/sm90/matmul.cuh"

namespace fl::sm90 {
namespace product {

template <typename T>
struct Curve {
    Pack<T, WIDE> value;
    Vec<WIDE> slope;
};

template <int FUNCTION, typename T>
FL_DEVICE Curve<T> curve_at(Pack<T, WIDE> gate) {
    Vec<WIDE> x = unpack(gate), slope;
    UNROLLED (i, WIDE) {
        const Activated f = activate<FUNCTION>(x[i]);
        x[i] = f.value, slope[i] = f.slope;
    }
    return {pack<T>(x), slope};
}

// One kernel serves every function: only the epilogue's warps branch.
template <typename Epilogue, typename T>
FL_DEVICE void apply_function(const Epilogue &epilogue, int row, int col, const Sums<T> &sums) {
    if (row >= epilogue.p.rows) return;
    switch (epilogue.p.function) {
    case FL_SILU: return epilogue.template apply<FL_SILU>(row, col, sums);
    case FL_GELU_TANH: return epilogue.template apply<FL_GELU_TANH>(row, col, sums);
    default: return epilogue.template apply<FL_GELU_ERF>(row, col, sums);
    }
}

// The tile holds gate, or gate in its left half and up in its right.
template <typename T>
struct Activate {
    fl_activation_problem p;
    fl_rows gate_bias, up_bias;

    FL_DEVICE void prefetch(int, int) const {}
    FL_DEVICE void operator()(int row, int col, const Sums<T> &sums) const {
        apply_function(*this, row, col, sums);
    }

    template <int FUNCTION>
    FL_DEVICE void apply(int row, int col, const Sums<T> &sums) const {
        UNROLLED (i, PANELS) {
            const int at = col + 64 * i;
            if (at >= p.cols || (p.up.data && i >= PANELS / 2)) return;
            const Pack<T, WIDE> gate = biased(sums.packs[i], gate_bias, at);
            Pack<T, WIDE> y = curve_at<FUNCTION>(gate).value;
            if (p.gate.data != p.y.data) store_streaming(p.gate, row, at, gate);
            if (i < PANELS / 2 && p.up.data) {
                const Pack<T, WIDE> up = biased(sums.packs[(i + PANELS / 2) % PANELS], up_bias, at);
                store_streaming(p.up, row, at, up);
                y = y * up;
            }
            store_streaming(p.y, row, at, y);
        }
    }
};

// The tile holds dy.
template <typename T>
struct Differentiate {
    fl_activation_problem p;

    // The eight lanes of a row ask for one line each: four of gate and four of up.
    FL_DEVICE void prefetch(int row, int col) const {
        const int lane = lane_index() % ROW_LANES, at = col - lane * WIDE + lane % PANELS * 64;
        const fl_rows from = lane < PANELS ? p.gate : p.up;
        if (from.data && row < p.rows && at < p.cols) prefetch_to_l2(&pack_at<T, WIDE>(from, row, at));
    }

    FL_DEVICE void operator()(int row, int col, const Sums<T> &sums) const {
        apply_function(*this, row, col, sums);
    }

    template <int FUNCTION>
    FL_DEVICE void apply(int row, int col, const Sums<T> &sums) const {
        Pack<T, WIDE> gates[PANELS] = {}, ups[PANELS] = {};
        UNROLLED (i, PANELS) {
            if (col + 64 * i < p.cols) gates[i] = load_streaming<T>(p.gate, row, col + 64 * i);
            if (col + 64 * i < p.cols && p.up.data) ups[i] = load_streaming<T>(p.up, row, col + 64 * i);
        }
        UNROLLED (i, PANELS) {
            const int at = col + 64 * i;
            if (at >= p.cols) return;
            const Curve<T> f = curve_at<FUNCTION>(gates[i]);
            Vec<WIDE> dgate = unpack(sums.packs[i]);
            UNROLLED (j, WIDE) dgate[j] *= f.slope[j];
            Pack<T, WIDE> y = f.value;
            if (p.up.data) {
                const Vec<WIDE> up = unpack(ups[i]);
                UNROLLED (j, WIDE) dgate[j] *= up[j];
                store_streaming(p.dup, row, at, y * sums.packs[i]);
                y = y * ups[i];
            }
            store_streaming(p.dgate, row, at, pack<T>(dgate));
            if (p.y.data) store_streaming(p.y, row, at, y);
        }
    }
};

} // namespace product

fl_status activated_matmul(const fl_call *call, const fl_activated_matmul_problem &p) {
    using namespace product;
    const fl_matmul_problem &first = p.products[0], *up = p.activation.up.data ? &p.products[1] : nullptr;
    return with_form(first, [&](auto type, auto b_transposed) {
        using T = decltype(type);
        constexpr bool B_TRANSPOSED = decltype(b_transposed)::value;
        if (p.activation.dy.data) return run<T, B_TRANSPOSED>(call, Differentiate<T>{p.activation}, first);
        return run<T, B_TRANSPOSED>(call, Activate<T>{p.activation, first.bias, up ? up->bias : fl_rows{}},
                                    first, up);
    });
}

} // namespace fl::sm90
