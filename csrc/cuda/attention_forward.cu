// Flash attention, forward. A block owns a tile of one head's queries, and each of its four warps some of the
// rows. It walks the keys that any of them sees:
//
//     S = Q K^T   while V arrives;   P = exp2(S - reference);   O += P V   while the next K arrives.
//
// Q, K and V have one buffer each. Keys outside the block's hull or hidden by key_mask are read as zeros, so
// they can hold anything. P is rounded to the dtype for its product; the sums are float32.
#include "cuda/attention.cuh"

namespace fl {
namespace {

constexpr int WARPS = 4, THREADS = 32 * WARPS;

template <int DIM_, int QUERIES_, int KEYS_>
struct Shape {
    static constexpr int DIM = DIM_, QUERIES = QUERIES_, KEYS = KEYS_, WARP_QUERIES = QUERIES / WARPS;

    struct Shared {
        Tile<QUERIES, DIM> q; // and at the end, the output
        Tile<KEYS, DIM> k, v;
    };
    static_assert(sizeof(Shared) + STATIC_SHARED_BYTES <= 99 << 10, "sm_86 has 99 KB");
    static_assert(WARP_QUERIES <= 32, "a lane holds each query's interval");
};

// The fastest of those tried on an H100. Two blocks share a multiprocessor, so one multiplies while the other
// exponentiates.
template <int DIM>
using ShapeFor = Shape<DIM, DIM <= 128 ? 128 : 64, 64>;

// Which keys the block's queries see.
template <typename S>
struct Visibility {
    const fl_mask &mask;
    int batch;
    fl_interval own;    // to the query in row `lane` of this warp
    fl_interval block;  // to any of the block's
    bool holes = false; // whether key_mask hides more than padding at the ends

    FL_DEVICE Visibility(const fl_mask &mask, int batch, int first_query) : mask(mask), batch(batch) {
        fl_interval unpadded = {0, mask.k_len};
        if (const uint8_t *kept = key_mask_of(mask, batch)) {
            unpadded = nothing();
            for (int key = threadIdx.x; key < mask.k_len; key += THREADS)
                if (kept[key]) unpadded = hull(unpadded, {key, key + 1});
            unpadded = block_hull<WARPS>(unpadded);
            bool hole = false;
            for (int key = threadIdx.x; key < mask.k_len; key += THREADS)
                hole |= contains(unpadded, key) && !kept[key];
            holes = __syncthreads_or(hole);
        }
        const int query = first_query + warp_index() * S::WARP_QUERIES + lane_index() % S::WARP_QUERIES;
        own = query < mask.q_len ? fl_visible_keys(&mask, batch, query, unpadded) : fl_interval{};
        block = block_hull<WARPS>(own);
    }

    // Of a tile of keys, for the warp's queries.
    FL_DEVICE bool none_seen(int first_key) const {
        return !__any_sync(ALL_LANES, touches(own, first_key, S::KEYS));
    }
    FL_DEVICE bool all_seen(int first_key) const {
        return __all_sync(ALL_LANES, !holes && covers(own, first_key, S::KEYS));
    }

    FL_DEVICE bool is_read(int key) const {
        return key < block.end && (!holes || key_mask_of(mask, batch)[key]);
    }

    // A tile may start at any key, so the walk steps over holes.
    FL_DEVICE int next_read(int key) const {
        for (; holes && key < block.end; key += 32)
            if (const unsigned read = __ballot_sync(ALL_LANES, is_read(key + lane_index())))
                return key + __ffs(read) - 1;
        return key;
    }

    FL_DEVICE void fetch(Tile<S::KEYS, S::DIM> &tile, fl_rows matrix, int first_key, int dim) const {
        if (!holes && first_key + S::KEYS <= block.end)
            tile.template fetch<THREADS>(matrix, first_key, dim, [](int) { return true; });
        else
            tile.template fetch<THREADS>(matrix, first_key, dim, [&](int key) { return is_read(key); });
    }

    FL_DEVICE void hide(Accumulator<S::WARP_QUERIES, S::KEYS> &s, int first_key) const {
        UNROLLED (word, S::KEYS / 32) {
            unsigned seen = bits_of(own, first_key + 32 * word);
            if (holes) seen &= __ballot_sync(ALL_LANES, is_read(first_key + 32 * word + lane_index()));
            UNROLLED (r, s.OWN_ROWS) s.hide(r, word, __shfl_sync(ALL_LANES, seen, s.row_of(r)));
        }
    }
};

// The running softmax of a thread's rows. A row's reference is a recent maximum: it moves only when a score
// passes it by 2^SLACK, which spares most steps the rescaling of O and keeps P well inside float16.
template <int ROWS>
struct Softmax {
    static constexpr float SLACK = 8,
                           UNSET = -3e38f;    // finite, so that a row of -inf gives zeros rather than NaN
    float reference[ROWS / 8], sum[ROWS / 8]; // a sum is this thread's share until finish()

    FL_DEVICE Softmax() {
        UNROLLED (r, ROWS / 8) reference[r] = UNSET, sum[r] = 0;
    }

    // Turns scores into P.
    template <int KEYS, int DIM>
    FL_DEVICE void step(Accumulator<ROWS, KEYS> &s, Accumulator<ROWS, DIM> &o, float to_log2) {
        float largest[ROWS / 8];
        bool moves = false;
        UNROLLED (r, s.OWN_ROWS) {
            largest[r] = s(r, 0);
            UNROLLED (c, s.OWN_COLS) largest[r] = fmaxf(largest[r], s(r, c));
            largest[r] = reduce_lanes(largest[r], 4, Max{}) * to_log2;
            moves |= largest[r] > reference[r] + SLACK;
        }
        if (__any_sync(ALL_LANES, moves)) {
            // Rows decide alone, so that none affects another's rounding.
            UNROLLED (r, s.OWN_ROWS) {
                const float next = largest[r] > reference[r] + SLACK ? largest[r] : reference[r];
                const float factor = fast_exp2(reference[r] - next);
                reference[r] = next, sum[r] *= factor;
                UNROLLED (c, o.OWN_COLS) o(r, c) *= factor;
            }
        }
        UNROLLED (c, s.OWN_COLS)
            UNROLLED (r, s.OWN_ROWS) sum[r] += s(r, c) = fast_exp2(s(r, c) * to_log2 - reference[r]);
    }

    // Normalises a row of O, and returns its logsumexp.
    template <int DIM>
    FL_DEVICE float finish(Accumulator<ROWS, DIM> &o, int r) const {
        const float total = reduce_lanes(sum[r], 4, Sum{}), inverse = total == 0 ? 0 : __fdividef(1, total);
        UNROLLED (c, o.OWN_COLS) o(r, c) *= inverse;
        return (reference[r] + __log2f(total)) * FL_LN2;
    }
};

// The host cannot read boundaries that live on the GPU, so each block checks them all.
FL_DEVICE bool boundaries_are_valid(const fl_mask &mask, Fault *fault) {
    if (!mask.cu_seqlens_q.data) return true;
    bool valid = true;
    const auto check = [&](fl_indices boundaries, int i, int length) {
        if (fl_boundary_is_valid(boundaries, i, length)) return;
        if (blockIdx.x == 0) report_fault(fault, Fault::BOUNDARY, fl_index_at(boundaries, i), length);
        valid = false;
    };
    for (int i = threadIdx.x; i <= mask.sequences; i += THREADS)
        check(mask.cu_seqlens_q, i, mask.q_len), check(mask.cu_seqlens_k, i, mask.k_len);
    return __syncthreads_and(valid);
}

template <typename T, typename S>
__global__ void __launch_bounds__(THREADS, 2)
    attention_forward_kernel(const __grid_constant__ fl_attention_problem p, const Schedule schedule,
                             const ScoreScale scale, Fault *fault) {
    extern __shared__ __align__(128) char shared_bytes[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(shared_bytes);

    const Schedule::Job job = schedule.job();
    const int batch = uniform(job.head / p.heads), head = job.head - batch * p.heads;
    const int kv_head = uniform(head / (p.heads / p.kv_heads));
    const int first_query = (schedule.tiles - 1 - job.tile) * S::QUERIES,
              warp_row = warp_index() * S::WARP_QUERIES;
    const fl_rows k = fl_head_rows(p.k, batch, kv_head), v = fl_head_rows(p.v, batch, kv_head);

    shared.q.template fetch<THREADS>(fl_head_rows(p.q, batch, head), first_query, p.dim,
                                     [&](int query) { return query < p.mask.q_len; });
    const Visibility<S> visible(p.mask, batch, first_query);
    if (!is_empty(visible.block)) visible.fetch(shared.k, k, visible.block.first, p.dim);

    Accumulator<S::WARP_QUERIES, S::DIM> o{};
    Softmax<S::WARP_QUERIES> softmax;
    if (!boundaries_are_valid(p.mask, fault))
        UNROLLED (r, o.OWN_ROWS) softmax.sum[r] = NAN;

    for (int key = visible.block.first, next; key < visible.block.end; key = next) {
        wait_for_copies();
        visible.fetch(shared.v, v, key, p.dim);
        Accumulator<S::WARP_QUERIES, S::KEYS> s{};
        multiply_add<T, S::DIM>(s, operand<LEFT, ALONG_ROWS>(shared.q, warp_row),
                                operand<RIGHT, ALONG_ROWS>(shared.k, 0));

        wait_for_copies();
        next = visible.next_read(key + S::KEYS);
        if (next < visible.block.end) visible.fetch(shared.k, k, next, p.dim);
        if (visible.none_seen(key)) continue;
        if (scale.capped())
            UNROLLED (r, s.OWN_ROWS)
                UNROLLED (c, s.OWN_COLS) s(r, c) = scale.cap(s(r, c));
        if (!visible.all_seen(key)) visible.hide(s, key);
        softmax.step(s, o, scale.to_log2);
        multiply_add<T, S::KEYS>(o, left_operand<T>(s), operand<RIGHT, DOWN_COLUMNS>(shared.v, 0));
    }

    UNROLLED (r, o.OWN_ROWS) {
        const float lse = softmax.finish(o, r);
        const int query = first_query + warp_row + o.row_of(r);
        if (p.lse && lane_index() % 4 == 0 && query < p.mask.q_len)
            p.lse[job.head * p.mask.q_len + query] = lse;
    }
    wait_for_copies(); // Q's, if there was no key to wait for
    o.template store<T>(shared.q, warp_row, 0);
    __syncthreads();
    shared.q.template flush<THREADS>(fl_head_rows(p.out, batch, head), first_query, p.mask.q_len, p.dim);
}

} // namespace

fl_status attention_forward(const fl_call *call, const fl_attention_problem *p) {
    const Gpu gpu = gpu_of(call);
    return with_half_type(p->q.dtype, [&](auto type) {
        return with_tile_dim(p->dim, [&](auto dim) {
            using S = ShapeFor<decltype(dim)::value>;
            const Schedule schedule(gpu, p->batch * p->heads, (int)fl_ceil_div(p->mask.q_len, S::QUERIES),
                                    p->heads / p->kv_heads);
            return launch(call, attention_forward_kernel<decltype(type), S>,
                          {schedule.blocks(), dim3(THREADS), sizeof(typename S::Shared)}, *p, schedule,
                          ScoreScale(*p), gpu.fault);
        });
    });
}

} // namespace fl
