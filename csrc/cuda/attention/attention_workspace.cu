// The small kernels before and after attention's backward pass.
#include "cuda/attention/attention_plain_backward.cuh"

namespace fl {
namespace {

// Blocks on an SM. The kernel waits on memory, so its rare path must not set its count of registers.
constexpr int notes_blocks(int dim) {
#if __CUDA_ARCH__ == 900
    if (dim <= 128) return dim == 64 ? 8 : 6;
#endif
    return dim <= 128 ? 5 : dim <= 256 ? 4 : 2;
}

// A block takes a strip of one head, with eight lanes to a query. It also zeroes the strip's dQ, a share of
// `zeroed`, and the count of jobs. A warp measures those of its four queries whose lse is too coarse.
template <typename T, int DIM>
__global__ void __launch_bounds__(8 * STRIP, notes_blocks(DIM))
    notes_kernel(const __grid_constant__ fl_attention_problem p, const Workspace w, int2 *zeroed,
                 const int64_t zeroed_count, const ScoreScale scale) {
    const int head = blockIdx.x % p.heads, strip = blockIdx.x / p.heads % w.strips,
              batch = blockIdx.x / p.heads / w.strips;
    const int flat_head = batch * p.heads + head, row = threadIdx.x / 8, query = strip * STRIP + row;
    const bool exists = query < p.mask.q_len;
    follow_previous_kernel();

    Pack<T, WIDE> out[DIM / 64] = {}, dout[DIM / 64] = {};
    UNROLLED (j, DIM / 64)
        if (const int col = 64 * j + threadIdx.x % 8 * WIDE; exists && col < p.v_dim) {
            out[j] = pack_at<T, WIDE>(fl_head_rows(p.out, batch, head), query, col);
            dout[j] = pack_at<T, WIDE>(fl_head_rows(p.dout, batch, head), query, col);
        }
    const float lse = exists ? p.lse[flat_head * p.mask.q_len + query] : -INFINITY;
    const fl_interval keys =
        exists ? fl_visible_keys(&p.mask, batch, query, {0, p.mask.k_len}) : fl_interval{};

    float4 *dq = (float4 *)w.dq.piece_at<DIM>(flat_head, strip * STRIP, 0);
    UNROLLED (j, DIM / 32) dq[j * 8 * STRIP + threadIdx.x] = {};
    for (int64_t i = thread_in_grid(); i < zeroed_count; i += (int64_t)gridDim.x * blockDim.x) zeroed[i] = {};

    float delta = 0;
    UNROLLED (j, DIM / 64)
        UNROLLED (i, WIDE) delta += unpack(out[j])[i] * unpack(dout[j])[i];
    delta = reduce_lanes(delta, 8, Sum{});
    const bool blind = lse == -INFINITY, coarse = !blind && !(fabsf(lse) <= MAX_FINE_LSE);
    if (threadIdx.x % 8 == 0) {
        Notes &notes = w.notes[(int64_t)flat_head * w.strips + strip];
        notes.log2_sum[row] = blind ? 0 : coarse ? NAN : lse * FL_LOG2E;
        notes.delta[row] = blind ? 0 : delta;
        notes.keys[row] = blind ? fl_interval{} : keys;
        if (coarse) w.measured_of(flat_head, query) = {NAN, NAN, NAN};
    }

    if (head == 0) { // the mask is the same for all
        const Span span = {block_hull<STRIP / 4>(keys), __syncthreads_or(exists && blind) != 0};
        if (threadIdx.x == 0)
            w.spans[batch * w.strips + strip] = span, *w.jobs_taken = 0, *w.keys_spoiled = false;
    }

    const PlainBackward<T, DIM> plain = {{p, scale, batch}, w};
    unsigned leaders = __ballot_sync(ALL_LANES, coarse && isfinite(lse) && threadIdx.x % 8 == 0);
    for (; leaders; leaders &= leaders - 1) {
        const int leader = __ffs(leaders) - 1, own = strip * STRIP + threadIdx.x / 32 * 4 + leader / 8;
        const Statistics statistics = plain.measure(head, own);
        if (lane_index() == leader) w.measured_of(flat_head, own) = statistics;
    }
}

// dQ, dK and dV, each with a run of blocks.
struct Roundings {
    struct {
        GradientSums sums;
        fl_heads out;
        Extent extent;
        float scale;
        bool rotates;
        unsigned blocks;
    } of[3];
};

// A block takes a strip of a head. Each of its warps takes 16 x 32 of that, and the same in the head's other
// half, which RoPE pairs with it. Rows that are not finite are recomputed first, and at the end so are those
// of a dK and dV that the family's kernel has rounded.
template <typename T, int DIM>
__global__ void __launch_bounds__(DIM, 768 / DIM)
    round_sums_kernel(const __grid_constant__ Roundings all, const __grid_constant__ fl_attention_problem p,
                      const Workspace w, const ScoreScale score_scale) {
    constexpr int WARPS = DIM / 32;
    // From the end, where the last jobs have left their sums in L2.
    unsigned block = gridDim.x - 1 - blockIdx.x, index = 0;
    while (block >= all.of[index].blocks) block -= all.of[index++].blocks;
    const auto &[sums, out, extent, scale, rotates, blocks] = all.of[index];
    const unsigned strips = sums.padded_rows / STRIP, head = block / strips, batch = head / extent.heads;
    const int first_row = block % strips * STRIP + threadIdx.x / (DIM / 2) * 16,
              first_col = threadIdx.x % (DIM / 2) / 32 * 32, col = first_col + lane_index() % 4 * WIDE;
    follow_previous_kernel();

    Accumulator<16, 32> parts[2];
    const auto read_parts = [&] {
        UNROLLED (j, 2) parts[j] = all.of[index].sums.read<DIM, 32>(head, first_row, first_col + j * DIM / 2);
    };
    read_parts();
    const bool keys_spoiled = *w.keys_spoiled;
    if (__syncthreads_or(is_spoiled(parts[0]) || is_spoiled(parts[1]))) {
        const PlainBackward<T, DIM> plain = {{p, score_scale, (int)batch}, w};
#pragma unroll 1
        for (int row = threadIdx.x / 32; row < STRIP; row += WARPS)
            plain.mend_sums((Gradient)index, sums, head, head % extent.heads, block % strips * STRIP + row);
        __syncthreads();
        read_parts();
    }
    UNROLLED (j, 2) parts[j].scale(scale);
    CastingStore<FL_E5M2> store(index == DV ? p.cast : p.qk_cast);
    UNROLLED (r, 2) {
        const int row = first_row + parts[0].row_of(r);
        Pack<T, WIDE> packs[2] = {adjacent_pack<T>(parts[0], r, 0), adjacent_pack<T>(parts[1], r, 0)};
        if (rotates) w.rotate<T>(packs, batch, min(row, extent.rows - 1), col);
        UNROLLED (j, 2)
            if (row < extent.rows && col + j * DIM / 2 < extent.dim)
                store(pack_at<T, WIDE>(fl_head_rows(out, batch, head % extent.heads), row, col + j * DIM / 2),
                      packs[j]);
    }

    if (!keys_spoiled) return;
    const unsigned keys = p.batch * p.kv_heads * p.mask.k_len;
#pragma unroll 1
    for (unsigned i = blockIdx.x * WARPS + threadIdx.x / 32; i < 2 * keys; i += gridDim.x * WARPS) {
        const int key = i / 2 % p.mask.k_len, kv_head = i / 2 / p.mask.k_len;
        const PlainBackward<T, DIM> plain = {{p, score_scale, kv_head / p.kv_heads}, w};
        plain.mend_rounded(i % 2 ? DV : DK, kv_head % p.kv_heads, key);
    }
}

// A block takes a head. A sink is a key whose value is zero, so its dS is -P delta.
__global__ void __launch_bounds__(1024)
    sink_gradient_kernel(const __grid_constant__ fl_attention_problem p, const Workspace w) {
    const int head = blockIdx.x, row = lane_index();
    const float sink = __fmul_rn(load_any<1>(p.sinks, 0, head)[0], FL_LOG2E);
    float sum = 0;
    for (int i = threadIdx.x / STRIP; i < p.batch * w.strips; i += blockDim.x / STRIP) {
        const int flat_head = i / w.strips * p.heads + head, query = i % w.strips * STRIP + row;
        const auto [reference, share, delta] = w.statistics_of(flat_head, query);
        if (!is_empty(w.notes_of(flat_head, query).keys[row])) sum -= exp2f(sink - reference) * share * delta;
    }
    const Vec<1> total = reduce_row(Vec<1>{sum});
    if (threadIdx.x == 0) store_any(p.dsinks, 0, head, total);
}

// Under a causal mask, it takes about two jobs for each place on the GPU to pair long ones with short ones.
int splits_for(int64_t jobs, int group, int places) {
    int splits = 1;
    while (splits < group && (group % splits != 0 || 4 * jobs * splits < 7 * places)) splits++;
    return splits;
}

} // namespace

fl_status begin_backward(const fl_call *call, const fl_attention_problem &p, BackwardTiling tiling,
                         Workspace *w) {
    const int64_t heads = p.batch * p.heads, kv_heads = p.batch * p.kv_heads;
    const int64_t jobs = kv_heads * fl_ceil_div(p.mask.k_len, tiling.keys);
    w->splits = p.deterministic ? 1 : splits_for(jobs, p.heads / p.kv_heads, tiling.places);
    // At least one strip, even of no queries, because its block does the zeroing.
    w->dq.padded_rows = (int)fl_round_up(fl_max(p.mask.q_len, 1), tiling.queries);
    w->dk.padded_rows = w->dv.padded_rows = w->splits > 1 ? (int)fl_round_up(p.mask.k_len, STRIP) : 0;
    w->strips = w->dq.padded_rows / STRIP, w->dim = tiling.dim;
    const bool rotates = p.then_rope && p.then_rope->rotary == tiling.dim && can_ride_along(*p.then_rope);
    w->rope = rotates ? *p.then_rope : fl_rope_problem{};
    w->jobs_rotate = tiling.can_rotate && w->splits == 1 && w->rope.k_heads > 0;

    const size_t dq_floats = heads * w->dq.padded_rows * tiling.dim;
    const size_t dk_floats = kv_heads * w->dk.padded_rows * tiling.dim;
    const size_t zeroed_bytes =
        p.deterministic ? dq_floats / (16 * 32) * sizeof(int) : 2 * dk_floats * sizeof(float);
    const size_t bytes[] = {heads * w->strips * sizeof(Notes),
                            (size_t)p.batch * w->strips * sizeof(Span),
                            sizeof *w->jobs_taken,
                            dq_floats * sizeof(float),
                            zeroed_bytes,
                            heads * w->dq.padded_rows * sizeof(Statistics),
                            sizeof *w->keys_spoiled};
    void *pieces[7];
    FL_TRY(fl_reserve(call, 7, bytes, pieces));
    w->notes = (Notes *)pieces[0], w->spans = (Span *)pieces[1], w->jobs_taken = (unsigned *)pieces[2];
    w->dq.data = (float *)pieces[3], w->dk.data = (float *)pieces[4], w->dv.data = w->dk.data + dk_floats;
    w->turns = p.deterministic ? (int *)pieces[4] : nullptr;
    w->measured = (Statistics *)pieces[5], w->keys_spoiled = (bool *)pieces[6];

    return with_type_and_any_width(p.q.dtype, w->dim, [&](auto type, auto dim) {
        return launch(call, notes_kernel<decltype(type), dim.value>,
                      {heads * w->strips, dim3(8 * STRIP), 0, EARLY}, p, *w, (int2 *)pieces[4],
                      zeroed_bytes / sizeof(int2), ScoreScale(p));
    });
}

fl_status end_backward(const fl_call *call, const fl_attention_problem &p, const Workspace &w) {
    if (p.dsinks.data) FL_TRY(launch(call, sink_gradient_kernel, {p.heads, dim3(1024)}, p, w));
    return with_type_and_any_width(p.q.dtype, w.dim, [&](auto type, auto dim) {
        fl_rope_problem rest = p.then_rope ? *p.then_rope : fl_rope_problem{};
        const bool rotates = w.rope.rotary > 0;
        Roundings all = {{{w.dq, p.dq, query_extent(p), p.scale, rotates, 0},
                          {w.dk, p.dk, key_extent(p), 1, rotates, 0},
                          {w.dv, p.dv, value_extent(p), 1, false, 0}}};
        int64_t blocks = 0;
        for (auto &one : all.of) {
            const int64_t own = (int64_t)one.extent.batch * one.extent.heads * (one.sums.padded_rows / STRIP);
            one.blocks = (unsigned)own, blocks += own;
        }
        FL_TRY(launch(call, round_sums_kernel<decltype(type), dim.value>, {blocks, dim3(dim.value), 0, EARLY},
                      all, p, w, ScoreScale(p)));

        if (rotates) rest.q_heads = 0;
        if ((rotates && w.splits > 1) || w.jobs_rotate) rest.k_heads = 0;
        return rest.q_heads + rest.k_heads ? rope(call, &rest) : FL_OK;
    });
}

} // namespace fl
