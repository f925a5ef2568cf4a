// Flash attention, forward. A block owns a tile of one head's queries, and each of its four warps some of the
// rows. It walks the keys that any of them sees:
//
//     S = Q K^T   while V arrives;   P = exp2(S - reference);   O += P V   while the next K arrives.
//
// Q, K and V have one buffer each. Keys outside the block's hull or hidden by key_mask are read as zeros, so
// they can hold anything. P is rounded to the dtype for its GEMM; the sums are float32.
//
// Registers hold 256 channels of O, so wider values are cut into slices. Each has a block, which makes S
// anew.
#include "cuda/attention/attention_plain.cuh"
#include "cuda/attention/attention_softmax.cuh"

namespace fl::portable {
namespace {

constexpr int WARPS = 4, THREADS = 32 * WARPS;

template <int DIM_, int QUERIES_, int KEYS_>
struct Shape {
    static constexpr int DIM = DIM_, QUERIES = QUERIES_, KEYS = KEYS_, WARP_QUERIES = QUERIES / WARPS;
    static constexpr int SLICES = slices_of(DIM), V_DIM = value_width(DIM) / SLICES;

    struct Shared {
        Tile<QUERIES, DIM> q; // and at the end, the output
        Tile<KEYS, DIM> k;
        Tile<KEYS, V_DIM> v;
    };
    static constexpr int SHARED_BYTES = sizeof(Shared) + STATIC_SHARED_BYTES;
    static_assert(WARP_QUERIES <= 32, "a lane holds each query's interval");
};

// The fastest of those tried on an H100. Two blocks share an SM, so one multiplies while the other
// exponentiates; at 192 channels, 48 keys leave an A100 room for that. Dropout needs registers of its own.
template <int DIM, bool DROPOUT>
using Roomy = Shape<DIM, DIM <= (DROPOUT ? 64 : 192) ? 128 : 64, DIM == 192 ? 48 : 64>;

// For the 99 KB of sm_86.
template <int DIM, bool DROPOUT>
using Compact = std::conditional_t<DIM <= 256, Roomy<DIM, DROPOUT>, Shape<DIM, 64, 16>>;

// Which keys the block's queries see.
template <typename S>
struct Visibility {
    const fl_mask &mask;
    int batch;
    fl_interval own;   // to the query in row `lane` of this warp
    fl_interval block; // to any of the block's
    bool holes;

    FL_DEVICE Visibility(const fl_mask &mask, int batch, int first_query) : mask(mask), batch(batch) {
        const Padding padding = padding_of<WARPS>(mask, batch);
        holes = padding.holes;
        const int query = first_query + warp_index() * S::WARP_QUERIES + lane_index() % S::WARP_QUERIES;
        own = query < mask.q_len ? fl_visible_keys(&mask, batch, query, padding.unpadded) : fl_interval{};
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

    template <int COLS>
    FL_DEVICE void fetch(Tile<S::KEYS, COLS> &tile, fl_rows matrix, int first_key, int dim) const {
        if (!holes && first_key + S::KEYS <= block.end)
            tile.template fetch<THREADS>(matrix, first_key, dim, [](int) { return true; });
        else
            tile.template fetch<THREADS>(matrix, first_key, dim, [&](int key) { return is_read(key); });
    }

    FL_DEVICE void hide(Accumulator<S::WARP_QUERIES, S::KEYS> &s, int first_key) const {
        UNROLLED (word, (S::KEYS + 31) / 32) {
            unsigned seen = bits_of(own, first_key + 32 * word);
            if (holes) seen &= __ballot_sync(ALL_LANES, is_read(first_key + 32 * word + lane_index()));
            UNROLLED (r, s.OWN_ROWS) s.hide(r, word, __shfl_sync(ALL_LANES, seen, s.row_of(r)));
        }
    }
};

template <typename T, typename S, bool DROPOUT>
__global__ void __launch_bounds__(THREADS, 2)
    attention_forward_kernel(const __grid_constant__ fl_attention_problem p, const Schedule schedule,
                             const ScoreScale scale, Fault *fault) {
    extern __shared__ __align__(128) char shared_bytes[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(shared_bytes);

    const Schedule::Job job = schedule.job(blockIdx.x);
    const int flat_head = job.head / S::SLICES, first_col = job.head % S::SLICES * S::V_DIM;
    const int batch = uniform(flat_head / p.heads), head = flat_head - batch * p.heads;
    const int kv_head = uniform(head / (p.heads / p.kv_heads));
    const int first_query = (schedule.tiles - 1 - job.tile) * S::QUERIES,
              warp_row = warp_index() * S::WARP_QUERIES;
    const fl_rows k = fl_head_rows(p.k, batch, kv_head),
                  v = fl_rows_from(fl_head_rows(p.v, batch, kv_head), 0, first_col);
    const int cols = S::SLICES > 1 ? min(p.v_dim - first_col, S::V_DIM) : p.v_dim;

    shared.q.template fetch<THREADS>(fl_head_rows(p.q, batch, head), first_query, p.dim,
                                     [&](int query) { return query < p.mask.q_len; });
    const Visibility<S> visible(p.mask, batch, first_query);
    if (!is_empty(visible.block)) visible.fetch(shared.k, k, visible.block.first, p.dim);

    Accumulator<S::WARP_QUERIES, S::V_DIM> o{};
    const bool valid = boundaries_are_valid<WARPS>(p.mask, fault);
    Softmax<S::WARP_QUERIES> softmax(valid || hides_bad_boundaries(p));

    for (int key = valid ? visible.block.first : INT_MAX, next; key < visible.block.end; key = next) {
        wait_for_copies();
        visible.fetch(shared.v, v, key, cols);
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
        if (DROPOUT)
            for_each_dropped(p, s, flat_head, first_query + warp_row, key, warp_hull(visible.own),
                             [&](int r, int c) { s(r, c) = 0; });
        multiply_add<T, S::KEYS>(o, left_operand<T>(s), operand<RIGHT, DOWN_COLUMNS>(shared.v, 0));
    }

    const bool spoiled = has_documents(p.mask) && is_spoiled(o);
    UNROLLED (r, o.OWN_ROWS)
        o.scale_row(r, softmax.finish(p, r, batch, head, first_query + warp_row + o.row_of(r)));
    wait_for_copies(); // Q's, if there was no key to wait for
    o.template store<T>(shared.q, warp_row, 0);
    const bool mends = __syncthreads_or(spoiled);
    with_store<FL_E4M3>(p.cast, [&](auto &&store) {
        shared.q.template flush<THREADS, T>(fl_rows_from(fl_head_rows(p.out, batch, head), 0, first_col),
                                            first_query, p.mask.q_len, cols, store);
    });
    if (!mends) return;
    __syncthreads();
    Plain<T, S::DIM>{p, scale, batch}.mend_output(head, first_query + warp_row, S::WARP_QUERIES,
                                                  {first_col, first_col + cols});
}

template <typename T, typename S, bool DROPOUT>
fl_status run(const fl_call *call, const fl_attention_problem &p) {
    const Gpu gpu = gpu_of(call);
    const auto schedule =
        Schedule::in_sections(p.batch * p.heads * S::SLICES, (int)fl_ceil_div(p.mask.q_len, S::QUERIES),
                              5 * gpu.sm_count, p.heads / p.kv_heads * S::SLICES);
    return launch(call, attention_forward_kernel<T, S, DROPOUT>,
                  {schedule.jobs(), dim3(THREADS), sizeof(typename S::Shared)}, p, schedule, ScoreScale(p),
                  gpu.fault);
}

template <typename T, int DIM, bool DROPOUT>
fl_status run_what_fits(const fl_call *call, const fl_attention_problem &p) {
    using Large = Roomy<DIM, DROPOUT>;
    using Small = Compact<DIM, DROPOUT>;
    static_assert(Large::SHARED_BYTES <= 163 << 10 && Small::SHARED_BYTES <= 99 << 10);
    return Large::SHARED_BYTES <= gpu_of(call).shared_bytes ? run<T, Large, DROPOUT>(call, p)
                                                            : run<T, Small, DROPOUT>(call, p);
}

} // namespace

fl_status attention_forward(const fl_call *call, const fl_attention_problem &p) {
    FL_TRY(fl_reserve(call, 0, nullptr, nullptr)); // the other family needs workspace
    return with_type_and_any_width(p.q.dtype, tile_width(p), [&](auto type, auto dim) {
        using T = decltype(type);
        return p.dropout.seed ? run_what_fits<T, dim.value, true>(call, p)
                              : run_what_fits<T, dim.value, false>(call, p);
    });
}

} // namespace fl::portable
