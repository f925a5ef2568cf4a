// What an encoder layer does between its GEMMs and its attention.
#include "cuda/gemm/int8.cuh"

namespace fl {
namespace {

constexpr int PACKS = 4; // of a row, in each thread
constexpr int BLOCK_THREADS = 128, MAX_THREADS = FL_MAX_ENCODER_WIDTH / (PACKS * WIDE);

// threadIdx.x runs along a row, which stays in registers, and threadIdx.y across the rows of a block.
template <typename T>
__global__ void __launch_bounds__(MAX_THREADS) add_norm_kernel(const fl_add_norm_problem p) {
    const int64_t row = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    const int width = row < p.rows ? (int)p.width : 0; // spare threads still join the reductions
    const auto col = [](int pack) { return (int)(pack * blockDim.x + threadIdx.x) * WIDE; };
    follow_previous_kernel();
    if (p.y_levels.data && width && threadIdx.x == 0) p.y_levels.has_nan[row] = 0;
    __syncwarp(); // a row of several warps meets a barrier in the reductions

    Pack<T, WIDE> x[PACKS] = {}, residual[PACKS] = {};
    UNROLLED (j, PACKS)
        if (col(j) < width)
            x[j] = pack_at<T, WIDE>(p.x, row, col(j)),
            residual[j] = pack_at<T, WIDE>(p.residual, row, col(j));

    Vec<WIDE> sum[PACKS];
    Vec<1> total = {}, squares = {};
    UNROLLED (j, PACKS)
        UNROLLED (i, WIDE) total[0] += sum[j][i] = unpack(x[j])[i] + unpack(residual[j])[i];
    const float share = __frcp_rn((int)p.width), mean = reduce_row(total)[0] * share;
    UNROLLED (j, PACKS)
        if (col(j) < width)
            UNROLLED (i, WIDE) sum[j][i] -= mean, squares[0] += sum[j][i] * sum[j][i];
    const float rstd = rsqrtf(reduce_row(squares)[0] * share + p.eps), per_step = __frcp_rn(p.y_levels.step);

    UNROLLED (j, PACKS) {
        if (col(j) >= width) continue;
        const Vec<WIDE> weight = load<T, WIDE>(p.weight, 0, col(j)), bias = load<T, WIDE>(p.bias, 0, col(j));
        Vec<WIDE> y;
        UNROLLED (i, WIDE) y[i] = sum[j][i] * rstd * weight[i] + bias[i];
        store<T>(p.y, row, col(j), y);
        UNROLLED (i, WIDE) y[i] *= per_step;
        if (p.y_levels.data) store_levels(p.y_levels, row, col(j), y);
    }
}

constexpr int MOVE_THREADS = 256;
constexpr int CHECKED_ROWS = 2048, SLOTS_IN_FLIGHT = 16; // by a block; in a thread

// Counts the tokens that take each of the block's packed rows, while other blocks move them.
FL_DEVICE void check_slots(const fl_pack_rows_problem &p, Fault *fault) {
    __shared__ int takers[CHECKED_ROWS];
    const unsigned first = blockIdx.x * CHECKED_ROWS,
                   count = (unsigned)fl_min(CHECKED_ROWS, p.packed_rows - first);
    for (unsigned i = threadIdx.x; i < count; i += MOVE_THREADS) takers[i] = 0;
    __syncthreads();
    for (int64_t row = threadIdx.x; row < p.rows; row += SLOTS_IN_FLIGHT * MOVE_THREADS) {
        unsigned slots[SLOTS_IN_FLIGHT];
        UNROLLED (j, SLOTS_IN_FLIGHT)
            slots[j] = row + j * MOVE_THREADS < p.rows ? p.slots[row + j * MOVE_THREADS] : -1;
        UNROLLED (j, SLOTS_IN_FLIGHT)
            if (slots[j] - first < count) atomicAdd(&takers[slots[j] - first], 1);
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < count; i += MOVE_THREADS) {
        if (takers[i] == 1) continue;
        report_fault(fault, Fault::SLOT, first + i, p.packed_rows);
#pragma unroll 1
        for (int col = 0; col < p.width; col++) store_any(p.packed, first + i, col, Vec<1>{NAN});
    }
}

// The first `checkers` blocks check the slots. In the others, a warp moves a row.
__global__ void __launch_bounds__(MOVE_THREADS)
    pack_rows_kernel(const fl_pack_rows_problem p, const unsigned checkers, Fault *fault) {
    follow_previous_kernel();
    if (blockIdx.x < checkers) return check_slots(p, fault);
    const int64_t row = (int64_t)(blockIdx.x - checkers) * (MOVE_THREADS / 32) + threadIdx.x / 32;
    if (row >= p.rows) return;
    const int slot = p.slots[row], chunks = (int)p.width * fl_float_bytes(p.padded.dtype) / 16;
    const bool kept = slot >= 0 && slot < p.packed_rows;
    const int lane = threadIdx.x % 32;
    uint4 *padded = (uint4 *)fl_rows_from(p.padded, row, 0).data;
    uint4 *packed = (uint4 *)fl_rows_from(p.packed, slot, 0).data;
    if (p.unpack)
        for (int i = lane; i < chunks; i += 32) padded[i] = kept ? packed[i] : uint4{};
    else if (kept)
        for (int i = lane; i < chunks; i += 32) packed[i] = padded[i];
}

} // namespace

fl_status add_norm(const fl_call *call, const fl_add_norm_problem *p) {
    const int lanes = (int)fl_round_up(fl_ceil_div(p->width, PACKS * WIDE), 32);
    const dim3 threads(lanes, (int)fl_max(1, BLOCK_THREADS / lanes));
    return with_half_type(p->x.dtype, [&](auto type) {
        return launch(call, add_norm_kernel<decltype(type)>,
                      {fl_ceil_div(p->rows, threads.y), threads, 0, EARLY}, *p);
    });
}

fl_status pack_rows(const fl_call *call, const fl_pack_rows_problem *p) {
    const int64_t checkers = p->unpack ? 0 : fl_ceil_div(p->packed_rows, CHECKED_ROWS);
    const Grid grid = {checkers + fl_ceil_div(p->rows, MOVE_THREADS / 32), dim3(MOVE_THREADS), 0, EARLY};
    return launch(call, pack_rows_kernel, grid, *p, (unsigned)checkers, gpu_of(call).fault);
}

} // namespace fl
