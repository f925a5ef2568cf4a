// LoRA's down projections in a decode step: t = scale norm(x) a^T, in float32, with an optional RMSNorm.
//
// There is too little of `a` for the GEMM kernels to spread over the SMs. So a block takes a few rows of x
// and of `a` whole, and its threads split their columns.
#include "cuda/decode/matvec.cuh"

namespace fl {
namespace {

constexpr int THREADS = 512, ROWS = 4, RANKS = 2;

template <typename T>
__global__ void __launch_bounds__(THREADS)
    lora_down_kernel(const __grid_constant__ fl_matvec_problem p, const __grid_constant__ Adapters adapters) {
    const int across = adapters.ranks / RANKS, rank = blockIdx.x % across * RANKS,
              first = blockIdx.x / across * ROWS;
    const int rows = min((int)p.rows - first, ROWS);
    int part = 0;
    while (rank >= adapters.first[part] + p.parts[part].rank) part++;
    const fl_rows a = fl_rows_from(p.parts[part].a, rank - adapters.first[part], 0);
    admit_next_kernel();
    for (int col = threadIdx.x * WIDE; col < (int)p.width; col += THREADS * WIDE)
        UNROLLED (j, RANKS) prefetch_to_l2(fl_rows_from(a, j, col).data);
    wait_for_previous_kernel();

    Vec<ROWS *(RANKS + 1)> sums = {}; // for each row, its products and then its squares
    for (int col = threadIdx.x * WIDE; col < (int)p.width; col += THREADS * WIDE) {
        Vec<WIDE> factors[RANKS];
        Pack<T, WIDE> packs[ROWS];
        UNROLLED (r, ROWS) packs[r] = pack_at<T, WIDE>(p.x, first + min(r, rows - 1), col);
        UNROLLED (j, RANKS) factors[j] = load_any<WIDE>(a, j, col);
        if (p.gain.data) {
            const Vec<WIDE> gain = load<T, WIDE>(p.gain, 0, col);
            UNROLLED (j, RANKS)
                UNROLLED (i, WIDE) factors[j][i] *= gain[i] + p.gain_offset;
        }
        UNROLLED (r, ROWS) {
            const Vec<WIDE> x = unpack(packs[r]);
            UNROLLED (j, RANKS + 1)
                UNROLLED (i, WIDE)
                    sums[r * (RANKS + 1) + j] += x[i] * (j < RANKS ? factors[j % RANKS][i] : x[i]);
        }
    }
    sums = reduce_row(sums);
    UNROLLED (r, ROWS) {
        if (threadIdx.x != r || r >= rows) continue;
        const float rstd = p.gain.data ? rsqrtf(sums[r * (RANKS + 1) + RANKS] / (int)p.width + p.eps) : 1;
        UNROLLED (j, RANKS)
            adapters.t[(first + r) * adapters.ranks + rank + j] =
                sums[r * (RANKS + 1) + j] * rstd * p.parts[part].scale;
    }
}

} // namespace

bool suits_lora_down(const fl_matvec_problem &p) {
    const bool has_plain_x = !p.tail.residual.data && !p.centered && !p.norm_bias.data;
    for (const fl_weights *part = p.parts; part < p.parts + p.part_count; part++)
        if (part->rank && !(has_plain_x && part->rank % WIDE == 0 && all_aligned(part->a, part->b)))
            return false;
    return true;
}

fl_status lora_down(const fl_call *call, const fl_matvec_problem &p, const Adapters &adapters) {
    const Grid grid = {fl_ceil_div(p.rows, ROWS) * (adapters.ranks / RANKS), dim3(THREADS), 0, EARLY};
    return with_half_type(p.x.dtype, [&](auto type) {
        return launch(call, lora_down_kernel<decltype(type)>, grid, p, adapters);
    });
}

} // namespace fl
