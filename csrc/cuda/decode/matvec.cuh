// What the kernels behind `matvec` share. matvec.cu chooses between them.
#pragma once

#include "cuda/elementwise/activation.cuh"

namespace fl {

FL_DEVICE float activated(int function, float x) {
    if (function == FL_SILU) return activate<FL_SILU>(x).value;
    if (function >= FL_RELU)
        return function == FL_RELU ? activate<FL_RELU>(x).value : activate<FL_RELU_SQUARED>(x).value;
    return function == FL_GELU_TANH ? activate<FL_GELU_TANH>(x).value : activate<FL_GELU_ERF>(x).value;
}

// copy_async for weights. A stage can be as little as 64 bytes of a row, so L2 is asked for more.
FL_DEVICE void stream_pack(uint32_t to, const void *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

// wait_for_older_copies, for a count of at most MOST that is not a constant.
template <int MOST>
FL_DEVICE void wait_for_all_but(int newest) {
    if constexpr (MOST > 0)
        if (newest < MOST) return wait_for_all_but<MOST - 1>(newest);
    wait_for_older_copies<MOST>();
}

constexpr int MAX_SKINNY_ROWS = 64;

inline bool is_packed(const fl_matvec_problem &p) { return p.parts[0].packed.codes; }

// LoRA's down projections, times their scales: t is [rows, ranks], with each part's from its `first`.
struct Adapters {
    float *t;
    int ranks, first[4];

    // One output's, for ROWS rows from `row` on. Rows past the end repeat the last.
    template <int ROWS>
    FL_DEVICE Vec<ROWS> terms(const fl_matvec_problem &p, int part, int row, int output) const {
        const fl_weights &own = p.parts[part];
        Vec<ROWS> sums = {};
#pragma unroll 2
        for (int i = 0; i < (int)own.rank; i += WIDE) {
            const Vec<WIDE> b = load_any<WIDE>(own.b, output, i);
            UNROLLED (r, ROWS) {
                const Vec<WIDE> down =
                    load<float, WIDE>({t, ranks, FL_FLOAT32}, min(row + r, (int)p.rows - 1), first[part] + i);
                UNROLLED (j, WIDE) sums[r] += b[j] * down[j];
            }
        }
        return sums;
    }

    // Asks L2 for what `terms` reads of b, or its start.
    FL_DEVICE void prefetch(const fl_matvec_problem &p, int part, int output) const {
        if (p.parts[part].rank) prefetch_to_l2(fl_rows_from(p.parts[part].b, output, 0).data);
    }
};

inline Adapters adapters_of(const fl_matvec_problem &p) {
    Adapters a = {};
    for (int i = 0; i < p.part_count; i++) a.first[i] = a.ranks, a.ranks += (int)p.parts[i].rank;
    return a;
}

// The caller has checked that the rows of x and of float weights are whole, aligned packs of 16-bit elements.
bool suits_lora_down(const fl_matvec_problem &);
bool suits_four_bit_matvec(const fl_call *, const fl_matvec_problem &);
bool suits_skinny_gemm(const fl_call *, const fl_matvec_problem &);
bool suits_packed_gemm(const fl_call *, const fl_matvec_problem &);
size_t packed_gemm_bytes(const fl_call *, const fl_matvec_problem &); // of its `sums`
fl_status lora_down(const fl_call *, const fl_matvec_problem &, const Adapters &);
fl_status four_bit_matvec(const fl_call *, const fl_matvec_problem &, const Adapters &);
fl_status skinny_gemm(const fl_call *, const fl_matvec_problem &);
fl_status packed_gemm(const fl_call *, const fl_matvec_problem &, const Adapters &, float *sums);

namespace sm90 {
bool suits_decode_gemm(const fl_matvec_problem &);
fl_status decode_gemm(const fl_call *, const fl_matvec_problem &); // it reserves its own workspace
} // namespace sm90

} // namespace fl
