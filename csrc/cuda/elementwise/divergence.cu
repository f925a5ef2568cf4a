// The divergence of two rows of logits, a block for each pair; ops/divergence_row.h has the terms.
//
// One pass finds both logsumexps, a second sums the terms, and a third writes the gradient, which may replace
// the student's logits. The first keeps as much of the rows as fits in shared memory, and each later one
// starts where the last left the others in L2.
//
// The rounding of 16-bit logits hides that of the plain formulas, so they get those: 2.25 MUFU operations for
// a pair of logits in the first pass, and up to 3 in each other. Float32 logits get expm1 and log1p.
#include "cuda/elementwise/loss.cuh"
#include "ops/divergence_row.h"

namespace fl {
namespace {

// A thread holds two packs of each row, so those of float32 need more than 64 registers.
template <typename T>
constexpr int MAX_THREADS = sizeof(T) == 4 ? 512 : 1024;

template <typename T, int N>
struct Logits {
    Pack<T, N> student, teacher;
};

// Unlike fmaxf, this keeps NaN.
FL_DEVICE float at_least(float least, float x) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
    return x;
}

// Unlike `scores`, this takes a bias of any dtype.
template <typename T, int N>
FL_DEVICE Vec<N> finite_scores(const fl_loss_problem &p, int col, Pack<T, N> logits) {
    Vec<N> z = unpack(logits);
    if (sizeof(T) == 2 && !p.bias.data) return transformed<T>(p, z);
    if (p.bias.data) {
        const Vec<N> bias = sizeof(T) == 2 ? load<T, N>(p.bias, 0, col) : load_any<N>(p.bias, 0, col);
        UNROLLED (i, N) z[i] += bias[i];
    }
    z = transformed<T>(p, z);
    // This also keeps one head's scale from being fused into the difference of two equal scores.
    UNROLLED (i, N) z[i] = at_least(FL_LEAST_SCORE, z[i]);
    return z;
}

FL_DEVICE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

struct Terms {
    float q, log2_q, pull, rest;
};

template <fl_divergence_kind KIND>
FL_DEVICE Terms plain_terms(float beta, float log2_q, float log2_p) {
    if constexpr (KIND != FL_JSD) {
        const float q = fast_exp2(log2_q), p = fast_exp2(log2_p), r = (log2_q - log2_p) * FL_LN2;
        return KIND == FL_FORWARD_KL ? Terms{q, log2_q, q - p, -p * r} : Terms{q, log2_q, q * r, p - q};
    } else {
        // p and the mixture are taken over q, which is raised far enough for that, but too little to matter.
        log2_q = at_least(log2_p - 60, log2_q);
        const float q = fast_exp2(log2_q), gap = log2_p - log2_q, ratio = fast_exp2(gap);
        const float log_q_over_m = -FL_LN2 * fast_log2(fmaf(beta, ratio, 1 - beta));
        return {q, log2_q, q * log_q_over_m, q * ratio * fmaf(gap, FL_LN2, log_q_over_m)};
    }
}

// The smaller probability and the mixture are taken over the larger, so that neither underflows.
template <fl_divergence_kind KIND>
FL_DEVICE Terms precise_terms(float beta, float log2_q, float log2_p, float r) {
    const float larger = fast_exp2(fmaxf(log2_q, log2_p));
    const float ratio = fast_exp2(-fabsf(r) * FL_LOG2E), ratio_less_one = expm1f(-fabsf(r));
    const float q = r > 0 ? larger : larger * ratio, p = r > 0 ? larger * ratio : larger;
    const float excess = (r > 0 ? -larger : larger) * ratio_less_one;
    if constexpr (KIND != FL_JSD) {
        return KIND == FL_FORWARD_KL ? Terms{q, log2_q, excess, -p * r} : Terms{q, log2_q, q * r, -excess};
    } else {
        const float of_smaller = r > 0 ? beta : 1 - beta, of_larger = r > 0 ? 1 - beta : beta;
        const float mixture = fmaf(of_smaller, ratio, of_larger);
        const float log_mixture =
            mixture > 0.5f ? log1pf(of_smaller * ratio_less_one) : FL_LN2 * fast_log2(mixture);
        return {q, log2_q, q * (fminf(r, 0) - log_mixture), p * (fminf(-r, 0) - log_mixture)};
    }
}

template <fl_divergence_kind KIND, bool PRECISE>
FL_DEVICE Terms terms_of(const fl_comparison &c, float beta, float student, float teacher) {
    const float log2_q = fmaf(student - c.largest[0], FL_LOG2E, -__fmul_rn(c.log_sum[0], FL_LOG2E));
    const float log2_p = fmaf(teacher - c.largest[1], FL_LOG2E, -__fmul_rn(c.log_sum[1], FL_LOG2E));
    const float r = student - teacher - (c.largest[0] - c.largest[1]) - c.log_ratio;
    return PRECISE ? precise_terms<KIND>(beta, log2_q, log2_p, r) : plain_terms<KIND>(beta, log2_q, log2_p);
}

// Calls visit(col, logits) on the packs that fetch(pack index) returns, and then on the loose elements. The
// block takes blockDim.x packs a step, from step `first` round in `direction`, and loads one step ahead.
// Every call gives a thread the same share of the rows.
template <typename T, typename Fetch, typename Visit>
FL_DEVICE void for_each(const fl_divergence_problem &p, int packs, int first, int direction, Fetch fetch,
                        Visit visit) {
    const int threads = blockDim.x, steps = (packs + threads - 1) / threads;
    int i = (first < 0 ? steps - 1 : first < steps ? first : 0) * threads + (int)threadIdx.x;
    Logits<T, WIDE> next = {};
    if (steps > 0 && i < packs) next = fetch(i);
#pragma unroll 1
    for (int left = steps; left > 0; left--) {
        const Logits<T, WIDE> logits = next;
        const int index = i;
        i += direction * threads;
        if (i >= steps * threads) i = threadIdx.x;
        if (left > 1 && i < packs) next = fetch(i);
        if (index < packs) visit(index * WIDE, logits);
    }
#pragma unroll 1
    for (int col = packs * WIDE + threadIdx.x; col < p.student.cols; col += threads)
        visit(col, Logits<T, 1>{pack_at<T, 1>(p.student.logits, blockIdx.x, col),
                                pack_at<T, 1>(p.teacher.logits, blockIdx.x, col)});
}

template <typename T, fl_divergence_kind KIND>
__global__ void __launch_bounds__(MAX_THREADS<T>, 1)
    divergence_kernel(const __grid_constant__ fl_divergence_problem p, const int packs, const int kept_packs,
                      Fault *fault) {
    constexpr bool PRECISE = sizeof(T) == 4;
    constexpr int LAST_STEP = -1, UP = 1, DOWN = -1, ADD = 1, WRITE = 2;
    extern __shared__ uint4 shared[];
    Pack<T, WIDE> *kept = reinterpret_cast<Pack<T, WIDE> *>(shared); // the student's, then the teacher's
    const fl_loss_problem &student = p.student, &teacher = p.teacher;
    const int64_t row = blockIdx.x, label = fl_index_at(student.target, row);
    const auto write = [&](int col, auto gradient) {
        if constexpr (PRECISE)
            store_any(student.dlogits, row, col, gradient);
        else
            store<T>(student.dlogits, row, col, gradient);
    };

    if (!is_live(student, label)) {
        if (student.loss && threadIdx.x == 0) {
            fill_results(student, row, label, fault);
            p.comparisons[row] = {};
        }
        if (student.dlogits.data)
            for_each<T>(
                p, packs, 0, UP, [](int) { return Logits<T, WIDE>{}; },
                [&](int col, auto like) { write(col, zeros_like(like.student)); });
        return;
    }

    const Pack<T, WIDE> *of_student = &pack_at<T, WIDE>(student.logits, row, 0),
                        *of_teacher = &pack_at<T, WIDE>(teacher.logits, row, 0);
    const auto from_memory = [&](int i) { return Logits<T, WIDE>{of_student[i], of_teacher[i]}; };
    const auto from_nearest = [&](int i) {
        return i < kept_packs ? Logits<T, WIDE>{kept[i], kept[kept_packs + i]} : from_memory(i);
    };

    fl_comparison c;
    if (student.loss) {
        Tally<NO_EXTRAS> s, t;
        for_each<T>(p, packs, 0, UP, from_memory, [&](int col, auto logits) {
            if constexpr (sizeof logits.student > sizeof(T))
                if (const int i = col / WIDE; i < kept_packs)
                    kept[i] = logits.student, kept[kept_packs + i] = logits.teacher;
            s.add(student, col, finite_scores(student, col, logits.student));
            t.add(teacher, col, finite_scores(teacher, col, logits.teacher));
        });
        s.combine(student), t.combine(teacher);
        c = {{s.largest, t.largest}, {logf(s.exps), logf(t.exps)}, logf(s.exps / t.exps), 0};
    } else {
        c = p.comparisons[row];
    }

    Vec<3> sums{}; // of the pulls, of the rests, and of q log2(q)
    const float scale = fl_gradient_scale(&p, row);
    const auto pass = [&](int work, int first, int direction) {
        for_each<T>(p, packs, first, direction, from_nearest, [&](int col, auto logits) {
            const auto s = finite_scores(student, col, logits.student);
            const auto t = finite_scores(teacher, col, logits.teacher);
            auto gradient = zeros_like(logits.student);
            UNROLLED (i, decltype(gradient)::SIZE) {
                const Terms terms = terms_of<KIND, PRECISE>(c, p.beta, s[i], t[i]);
                if (work & ADD)
                    sums[0] += terms.pull, sums[1] += terms.rest, sums[2] += terms.q * terms.log2_q;
                gradient[i] = scale * (terms.pull - terms.q * c.pull);
            }
            if (work & WRITE) write(col, through_softcap(student, s, gradient));
        });
        if (work == WRITE) return;
        sums = reduce_row(sums);
        c.pull = sums[0];
        if (threadIdx.x == 0) fl_store_divergence(&p, row, c, sums[1], 0 - FL_LN2 * sums[2]);
    };

    // The forward KL's pulls sum to about 1e-7. Beside the rounding of 16-bit logits, that shows only where
    // one token has nearly all of the probability, so other rows need not wait for it.
    if constexpr (KIND == FL_FORWARD_KL && !PRECISE)
        if (student.loss && student.dlogits.data && c.log_sum[0] > 0x1p-10f)
            return pass(ADD | WRITE, LAST_STEP, DOWN);
    if (student.loss) pass(ADD, LAST_STEP, DOWN);
    if (student.dlogits.data) pass(WRITE, kept_packs / (int)blockDim.x, UP);
}

template <typename T>
auto divergence_kernel_for(fl_divergence_kind kind) {
    if (kind == FL_JSD) return divergence_kernel<T, FL_JSD>;
    return kind == FL_FORWARD_KL ? divergence_kernel<T, FL_FORWARD_KL> : divergence_kernel<T, FL_REVERSE_KL>;
}

} // namespace

fl_status divergence(const fl_call *call, const fl_divergence_problem *p) {
    const Gpu gpu = gpu_of(call);
    const fl_loss_problem &student = p->student, &teacher = p->teacher;
    const bool aligned = all_aligned(student.logits, teacher.logits, student.dlogits) &&
                         ((uintptr_t)student.bias.data | (uintptr_t)teacher.bias.data) % 16 == 0;
    return with_type(student.logits.dtype, [&](auto type) {
        using T = decltype(type);
        constexpr int PAIR_BYTES = sizeof(Logits<T, WIDE>);
        const int packs = aligned ? (int)(student.cols / WIDE) : 0;
        const int room = (gpu.shared_bytes - STATIC_SHARED_BYTES) / PAIR_BYTES;
        const int kept_packs = student.loss ? (int)fl_max(0, fl_min(packs, room)) : 0;
        // A block that takes over half of the shared memory runs alone, so it needs every thread it can have.
        const int threads = kept_packs > room / 2 ? MAX_THREADS<T> : student.cols >= 8192 ? 512 : 128;
        return launch(call, divergence_kernel_for<T>(fl_kind_of(p)),
                      {student.rows, dim3(threads), kept_packs * PAIR_BYTES}, *p, packs, kept_packs,
                      gpu.fault);
    });
}

} // namespace fl
