// Chooses between cuBLASLt and Hopper's own GEMM. That one only ties with cuBLASLt at multiplying, so it
// is taken where it saves a pass over memory or a gap between kernels, and where its tiles fit the shape well
// enough to keep the saving. A step that waits for the host has a GEMM of its own, which is quicker to
// launch.
#include "cuda/gemm/matmul.cuh"

#include <limits.h>

#include "cuda/elementwise/rope.cuh"

namespace fl {

#ifdef FL_HOPPER
namespace {

// TMA needs rows that start on 16 bytes, and addresses them with 32 bits.
bool can_be_mapped(fl_rows x, int64_t rows, int64_t cols) {
    return x.dtype != FL_FLOAT32 && is_aligned(x) && x.stride > 0 && x.stride < INT_MAX && rows > 0 &&
           cols > 0 && fl_max(rows, cols) < INT_MAX / 2;
}

// What both of Hopper's GEMMs need.
bool can_be_mapped(const fl_matmul_problem &p) {
    const fl_term first = p.terms[0];
    for (int i = 0; i < fl_term_count(&p); i++) {
        const fl_term t = p.terms[i];
        if (t.a_transposed != first.a_transposed || t.b_transposed != first.b_transposed) return false;
        if (!can_be_mapped(t.a, p.m, t.k) || !can_be_mapped(t.b, t.k, p.n)) return false;
    }
    if (p.idle_depth && !first.b_transposed) return false; // as LoRA's right side is
    return !p.alpha && all_aligned(p.c, p.bias, p.addend);
}

bool hopper_can_multiply(const fl_matmul_problem &p) {
    return can_be_mapped(p) && !p.terms[0].a_transposed && p.c.dtype == p.terms[0].a.dtype;
}

// As an output Linear does to a float32 residual stream. Each pass that a term saves counts twice.
bool adds_to_float32(const fl_matmul_problem &p) {
    const bool is_plain = p.terms[0].b_transposed && !p.terms[0].a_transposed && !p.bias.data && p.n % 8 == 0;
    return p.may_narrow && p.c.dtype == FL_FLOAT32 && p.addend.data && is_plain && can_be_mapped(p) &&
           p.c.stride < INT_MAX / 2 && p.addend.stride < INT_MAX / 2;
}

// Gate and up are multiplied as one, so they must differ only in their right sides.
bool are_paired(const fl_matmul_problem &gate, const fl_matmul_problem &up) {
    for (int i = 0; i <= fl_term_count(&gate) && i < FL_MAX_TERMS; i++) {
        const fl_term g = gate.terms[i], u = up.terms[i];
        if (g.k != u.k) return false;
        if (g.k && (g.a.data != u.a.data || g.a.stride != u.a.stride || g.b_transposed != u.b_transposed))
            return false;
    }
    return true;
}

// These two count an idle term of LoRA's.
int terms_of(const fl_matmul_problem &p) { return (int)fl_max(fl_term_count(&p), p.idle_depth ? 2 : 1); }

int64_t depth_of(const fl_matmul_problem &p) {
    int64_t depth = p.idle_depth;
    for (int i = 0; i < fl_term_count(&p); i++) depth += p.terms[i].k;
    return depth;
}

// What fusing saves: reads or writes of the whole result, and kernels.
struct Saving {
    double passes;
    int launches;
    bool gap = false; // before cuBLASLt's kernel
};

// Times are in what an SM takes to add one term to a tile: 12 ns on an H100.
constexpr double PASS_TIME = 230, LAUNCH_TIME = 320, CUBLAS_HOST_TIME = 850;

// For `sides` GEMMs like p as one. cuBLASLt is taken to lose nothing to ragged tiles or a last round, but
// to need a kernel for each term, which reads and writes the result again.
bool pays(const fl_call *call, const fl_matmul_problem &p, Saving saving, int sides = 1) {
    const int64_t n = sides * p.n, k = depth_of(p), places = gpu_of(call).sm_count;
    const int64_t tiles = fl_round_up(fl_ceil_div(p.m, sm90::TILE_ROWS), 2) * fl_ceil_div(n, sm90::TILE_COLS);
    const double full_rounds = (double)p.m * n / (places * sm90::TILE_ROWS * sm90::TILE_COLS);
    const int terms = terms_of(p);
    saving.passes += 2 * (terms - 1), saving.launches += sides * terms - 1;
    // Its kernels for several rounds wait for a memset. A shallow GEMM's time is memory's, which is not
    // counted.
    const bool gap = saving.gap && full_rounds > 1 && k > LAUNCH_TIME;
    const double apart =
        full_rounds * (k + saving.passes * PASS_TIME) + (saving.launches + gap) * LAUNCH_TIME;
    // Short kernels go no faster than the host launches them.
    const double launching = saving.launches ? CUBLAS_HOST_TIME + saving.launches * LAUNCH_TIME : 0;
    return prefers_hopper(call, fl_ceil_div(tiles, places) * k < fmax(apart, launching));
}

// Beyond this, which takes an H100 about 50 us, the GPU would fall behind the host.
constexpr int64_t MOST_SMALL_DEPTH = 12288;

bool suits_small(const fl_call *call, const fl_matmul_problem &p) {
    if (!p.host_bound || !can_be_mapped(p) || p.n % 8) return false;
    if (p.terms[0].a_transposed && p.terms[0].b_transposed) return false;
    return sm90::small_matmul_rounds(call, p) * depth_of(p) <= MOST_SMALL_DEPTH;
}

} // namespace

// A layer has some 16 width^2 weights, and reading them takes as long as multiplying 256 rows. At this limit,
// an H100 trains it in about half the time that its host takes.
bool is_host_bound(const fl_call *call, int64_t rows, int64_t width) {
    constexpr double MOST_WORK = 6e8;
    return chosen_family() == FL_FASTEST_KERNELS &&
           prefers_hopper(call, (double)fl_max(rows, 256) * width * width <= MOST_WORK);
}

fl_status matmul(const fl_call *call, const fl_matmul_problem *p) {
    if (suits_small(call, *p)) return sm90::small_matmul(call, *p);
    if (hopper_can_multiply(*p) && p->n % 8 == 0 && pays(call, *p, {0, 0, true}))
        return sm90::matmul(call, *p);
    if (adds_to_float32(*p) && pays(call, *p, {2. * (terms_of(*p) - 1), 0})) return sm90::matmul(call, *p);
    return cublas_matmul(call, p);
}

fl_status activated_matmul(const fl_call *call, const fl_activated_matmul_problem *p) {
    const fl_activation_problem &a = p->activation;
    const fl_matmul_problem &first = p->gemms[0], &second = p->gemms[1];
    const bool paired = a.up.data && !a.dy.data;
    const bool fits =
        a.function <= FL_GELU_ERF && hopper_can_multiply(first) && !first.addend.data && a.cols % 8 == 0 &&
        all_aligned(a.gate, a.up, a.y, a.dgate, a.dup) && !(a.dy.data && first.bias.data) &&
        (!paired || (hopper_can_multiply(second) && !second.addend.data && are_paired(first, second)));
    if (fits && pays(call, first, {a.dy.data ? 2. : 1., 1}, 1 + paired))
        return sm90::activated_matmul(call, *p);
    return fl_matmul_then_activation(call, p);
}

bool fuses_rope(const fl_call *call, const fl_matmul_rope_problem *p) {
    const fl_matmul_problem &gemm = p->gemm;
    const fl_rope_problem &rope = p->rope;
    if (!hopper_can_multiply(gemm) || !gemm.terms[0].b_transposed || gemm.addend.data) return false;
    if ((rope.dim != 64 && rope.dim != 128) || rope.rotary != rope.dim || !can_ride_along(rope)) return false;
    return pays(call, gemm, {2. * (rope.q_heads + rope.k_heads) * rope.dim / gemm.n, 1});
}

fl_status matmul_rope(const fl_call *call, const fl_matmul_rope_problem *p) {
    return sm90::matmul_rope(call, *p);
}

bool fuses_loss(const fl_call *call, const fl_matmul_loss_problem *p) {
    const fl_loss_problem &loss = p->loss;
    const fl_loss_options &o = loss.options;
    if (!hopper_can_multiply(p->gemm) || !p->gemm.terms[0].b_transposed) return false;
    if (loss.bias.data || loss.class_weight.data) return false;
    if (loss.loss && (o.label_smoothing > 0 || sm90::loss_scratch_bytes(loss.cols) * 2 * sm90::TILE_ROWS >
                                                   sm90::EPILOGUE_SCRATCH_BYTES))
        return false;
    // A gradient made before its row's sum is known must be a multiple of the softmax, and needs bfloat16's
    // range.
    if (loss.loss && loss.dlogits.data &&
        (loss.dlogits.dtype != FL_BFLOAT16 || o.z_loss > 0 || o.token_scaling))
        return false;
    return pays(call, p->gemm, {2, 0});
}

fl_status matmul_loss(const fl_call *call, const fl_matmul_loss_problem *p) {
    return sm90::matmul_loss(call, *p);
}
#else
fl_status matmul(const fl_call *call, const fl_matmul_problem *p) { return cublas_matmul(call, p); }
#endif

} // namespace fl
