// Flash attention, backward. A block owns a tile of keys, keeps their dK and dV in registers, and walks the
// queries that see them, over every head of the group:
//
//     P = exp2(Q K^T - lse);   dS = P (dO V^T - delta)       both rounded into shared memory
//     dV += P^T dO;   dK += dS^T Q
//     dQ += dS K                                             by atomics, while the next Q and dO arrive
//
// The warps divide each GEMM into near-square parts, which keeps ldmatrix traffic lowest. When there are
// too few blocks to fill the GPU, a group's heads are split among several, and dK and dV take atomics too.
#include "cuda/attention/attention_workspace.cuh"

namespace fl::portable {
namespace {

constexpr int STATIC_BYTES = 512; // of shared memory. The widest heads leave sm_86 no more.

// How a block's warps divide a [ROWS, COLS] result. A small one goes to the first few.
template <int ROWS, int COLS, int ALL_WARPS>
struct Division {
    static constexpr int WARPS = ROWS * COLS >= 16 * 16 * ALL_WARPS ? ALL_WARPS : ROWS * COLS / (16 * 16);
    static constexpr int AREA = ROWS * COLS / WARPS, HEIGHT = AREA >= 32 * 32 && ROWS >= 32 ? 32 : 16,
                         WIDTH = AREA / HEIGHT;
    using Part = Accumulator<HEIGHT, WIDTH>;
    static FL_DEVICE int row(unsigned warp) { return warp % (ROWS / HEIGHT) * HEIGHT; }
    static FL_DEVICE int col(unsigned warp) { return warp / (ROWS / HEIGHT) * WIDTH; }
};

template <int DIM_, int QUERIES_, int KEYS_, int WARPS_, int V_DIM_ = DIM_>
struct Shape {
    static constexpr int DIM = DIM_, V_DIM = V_DIM_, QUERIES = QUERIES_, KEYS = KEYS_, WARPS = WARPS_,
                         THREADS = 32 * WARPS;
    static constexpr int STRIPS = (QUERIES + STRIP - 1) / STRIP;
    static constexpr int BLOCKS = 8 / WARPS; // on an SM, at 255 registers a thread
    using Scores = Division<QUERIES, KEYS, WARPS>;
    using KeyGradient = Division<KEYS, DIM, WARPS>;
    using ValueGradient = Division<KEYS, V_DIM, WARPS>;
    using QueryGradient = Division<QUERIES, DIM, WARPS>;

    struct Shared {
        Tile<KEYS, DIM> k; // and at the end, its gradient; likewise v
        Tile<KEYS, V_DIM> v;
        Tile<QUERIES, DIM> q;
        Tile<QUERIES, V_DIM> dout;
        Tile<QUERIES, 2 * KEYS> scores; // P beside dS
        Notes notes[STRIPS];
    };
    static constexpr int SHARED_BYTES = sizeof(Shared) + STATIC_BYTES;

    // Where a step's first query is in `notes`: a step may be half a strip.
    static FL_DEVICE int first_note(int first_query) { return QUERIES < STRIP ? first_query % STRIP : 0; }
};

// The fastest of those tried on an H100. Roomy shapes fit an A100, and compact ones the 99 KB of sm_86.
template <int DIM>
struct Shapes;
template <>
struct Shapes<64> {
    using Roomy = Shape<64, 32, 128, 4>;
    using Compact = Roomy;
};
template <>
struct Shapes<128> {
    using Roomy = Shape<128, 64, 128, 8>;
    using Compact = Shape<128, 32, 64, 4>;
};
template <>
struct Shapes<192> { // a warp's share of the channels is a power of two
    using Roomy = Shape<256, 64, 64, 8, 128>;
    using Compact = Shape<256, 32, 32, 4, 128>;
};
template <>
struct Shapes<256> {
    using Roomy = Shape<256, 64, 64, 8>;
    using Compact = Shape<256, 32, 32, 4>;
};
template <>
struct Shapes<512> {
    using Roomy = Shape<512, 32, 32, 8>;
    using Compact = Shape<512, 16, 32, 8>;
};

// Queries that see nothing become zeros, since their P of zero would not cancel a NaN in Q or dO.
template <typename S>
FL_DEVICE void wait_for_queries(typename S::Shared &shared, int first_query) {
    wait_for_own_copies();
    __syncwarp(); // each warp has copied one strip's notes
    const bool blind =
        threadIdx.x < S::QUERIES &&
        is_empty(shared.notes[threadIdx.x / STRIP].keys[S::first_note(first_query) + lane_index()]);
    if (!__syncthreads_or(blind)) return;
    if (blind) shared.q.zero_row(threadIdx.x), shared.dout.zero_row(threadIdx.x);
    __syncthreads();
}

// Where a step's scores lie. `head` counts over the batch.
struct Corner {
    int head, query, key;
};

// Writes the warp's part of P and dS. PLAIN means no softcap and nothing to mask: without their branches, the
// exponentials overlap the second GEMM. `kept` has a bit for each of the warp's keys that key_mask keeps.
template <typename T, typename S, bool PLAIN, bool EXTRAS>
FL_DEVICE void score_gradients(const fl_attention_problem &p, typename S::Shared &shared, ScoreScale scale,
                               int warp, Corner corner, unsigned kept) {
    const int row = S::Scores::row(warp), col = S::Scores::col(warp);
    const Notes &notes = shared.notes[row / STRIP];
    typename S::Scores::Part s{}, ds;
    const auto own = [&](int r) { return S::first_note(corner.query) + row % STRIP + s.row_of(r); };
    UNROLLED (r, s.OWN_ROWS)
        UNROLLED (c, s.OWN_COLS) ds(r, c) = EXTRAS ? 0 : -notes.delta[own(r)];
    multiply_add<T, S::DIM>(s, operand<LEFT, ALONG_ROWS>(shared.q, row),
                            operand<RIGHT, ALONG_ROWS>(shared.k, col));
    multiply_add<T, S::V_DIM>(ds, operand<LEFT, ALONG_ROWS>(shared.dout, row),
                              operand<RIGHT, ALONG_ROWS>(shared.v, col));

    unsigned dropped = 0;
    const auto bit = [&](int r, int c) { return 1u << (r * s.OWN_COLS + c); };
    if (EXTRAS && p.dropout.seed)
        UNROLLED (r, s.OWN_ROWS) {
            const uint32_t word = dropout_word(p, corner.head, corner.query + row + s.row_of(r));
            UNROLLED (c, s.OWN_COLS)
                if (fl_is_dropped(&p.dropout, word, corner.key + col + s.col_of(c)))
                    dropped |= bit(r, c), ds(r, c) = 0;
        }
    if (EXTRAS)
        UNROLLED (r, s.OWN_ROWS)
            UNROLLED (c, s.OWN_COLS) ds(r, c) = ds(r, c) * p.dropout.gain - notes.delta[own(r)];
    if (!PLAIN && scale.capped())
        UNROLLED (r, s.OWN_ROWS)
            UNROLLED (c, s.OWN_COLS) s(r, c) = scale.cap(s(r, c)), ds(r, c) *= 1 - s(r, c) * s(r, c);
    UNROLLED (r, s.OWN_ROWS) {
        if (!PLAIN) s.hide(r, 0, bits_of(notes.keys[own(r)], corner.key + col) & kept);
        const float log2_sum = notes.log2_sum[own(r)];
        UNROLLED (c, s.OWN_COLS) {
            ds(r, c) *= s(r, c) = fast_exp2(s(r, c) * scale.to_log2 - log2_sum);
            if (dropped & bit(r, c)) s(r, c) = 0;
        }
    }
    s.template store<T>(shared.scores, row, col);
    ds.template store<T>(shared.scores, row, S::KEYS + col);
}

// The queries that see any of a tile's keys, in whole strips, and the hull of all that they see.
struct Audience {
    fl_interval queries, keys;
};

template <typename S>
FL_DEVICE Audience audience_of(const Span *spans, int strips, int first_key) {
    fl_interval queries = nothing(), keys = nothing();
    for (int strip = threadIdx.x; strip < strips; strip += S::THREADS) {
        if (!touches(spans[strip].keys, first_key, S::KEYS)) continue;
        queries = hull(queries, {strip * STRIP, (strip + 1) * STRIP});
        keys = hull(keys, spans[strip].keys);
    }
    return {block_hull<S::WARPS>(queries), block_hull<S::WARPS>(keys)};
}

// Blocks need not start in the order of their numbers, but one may wait only for those that have started.
FL_DEVICE unsigned order_of_arrival(unsigned *arrivals) {
    __shared__ unsigned own;
    if (threadIdx.x == 0) own = atomicAdd(arrivals, 1);
    __syncthreads();
    return own;
}

// EXTRAS adds dropout and the deterministic order.
template <typename T, typename S, bool EXTRAS>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    attention_backward_kernel(const __grid_constant__ fl_attention_problem p, const Workspace w,
                              const Schedule schedule, const ScoreScale scale) {
    using Scores = typename S::Scores;
    using KeyGradient = typename S::KeyGradient;
    using ValueGradient = typename S::ValueGradient;
    using QueryGradient = typename S::QueryGradient;
    extern __shared__ __align__(128) char shared_bytes[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(shared_bytes);

    const bool ordered = EXTRAS && p.deterministic;
    const Schedule::Job job = schedule.job(ordered ? order_of_arrival(w.jobs_taken) : blockIdx.x);
    const int flat_kv_head = uniform(job.head / w.splits), batch = uniform(flat_kv_head / p.kv_heads);
    const int kv_head = flat_kv_head - batch * p.kv_heads, heads = uniform(p.heads / p.kv_heads / w.splits);
    const int first_head = job.head * heads - batch * p.heads;
    const int warp = warp_index(), first_key = job.tile * S::KEYS;

    // Keys outside the hull or hidden by key_mask are read as zeros, so they can hold anything.
    const Audience audience = audience_of<S>(w.spans + batch * w.strips, w.strips, first_key);
    const uint8_t *key_mask = key_mask_of(p.mask, batch);
    const auto is_read = [&](int key) {
        return contains(audience.keys, key) && (!key_mask || key_mask[key]);
    };
    shared.k.template fetch<S::THREADS>(fl_head_rows(p.k, batch, kv_head), first_key, p.dim, is_read);
    shared.v.template fetch<S::THREADS>(fl_head_rows(p.v, batch, kv_head), first_key, p.v_dim, is_read);
    static_assert(Scores::WIDTH <= 32, "a word has a bit for each of the warp's keys");
    const bool scores = Scores::WARPS == S::WARPS || warp < Scores::WARPS;
    const unsigned kept = __ballot_sync(
        ALL_LANES, scores && is_read(first_key + Scores::col(warp) + lane_index() % Scores::WIDTH));

    const auto fetch_queries = [&](int head, int first) {
        const auto exists = [&](int query) { return query < p.mask.q_len; };
        shared.q.template fetch<S::THREADS>(fl_head_rows(p.q, batch, head), first, p.dim, exists);
        shared.dout.template fetch<S::THREADS>(fl_head_rows(p.dout, batch, head), first, p.v_dim, exists);
        static_assert(sizeof(Notes) == 16 * STRIP, "a thread for each query copies them");
        const Notes *notes = w.notes + (int64_t)(batch * p.heads + head) * w.strips + first / STRIP;
        if (threadIdx.x < S::STRIPS * STRIP)
            copy_async(shared_address((uint4 *)shared.notes + threadIdx.x),
                       (const uint4 *)notes + threadIdx.x,
                       first - S::first_note(first) + threadIdx.x < w.dq.padded_rows);
    };

    // The walk starts from the last queries, so that blocks that start together share them in L2.
    // In a fixed order, hidden keys must still take their turns.
    const bool walks = __syncthreads_or(kept) || (ordered && !is_empty(audience.queries));
    const int tiles = walks ? (audience.queries.end - audience.queries.first - 1) / S::QUERIES + 1 : 0;
    int head = first_head, first_query = audience.queries.first + (tiles - 1) * S::QUERIES;
    if (tiles > 0) fetch_queries(head, first_query);

    typename KeyGradient::Part dk{};
    typename ValueGradient::Part dv{};
    Turn turn;
    for (int steps = tiles * heads; steps > 0; steps--) {
        wait_for_queries<S>(shared, first_query);
        const Corner corner = {batch * p.heads + head, first_query, first_key};
        const int row = S::first_note(first_query) + Scores::row(warp) + lane_index() % Scores::HEIGHT;
        const fl_interval keys = shared.notes[row / STRIP].keys[row % STRIP];
        const bool plain = !scale.capped() && covers(keys, first_key + Scores::col(warp), Scores::WIDTH) &&
                           kept == ALL_LANES;
        if (!EXTRAS && __all_sync(ALL_LANES, plain))
            score_gradients<T, S, true, EXTRAS>(p, shared, scale, warp, corner, kept);
        else if (scores)
            score_gradients<T, S, false, EXTRAS>(p, shared, scale, warp, corner, kept);
        __syncthreads();

        multiply_add<T, S::QUERIES>(dv, operand<LEFT, DOWN_COLUMNS>(shared.scores, ValueGradient::row(warp)),
                                    operand<RIGHT, DOWN_COLUMNS>(shared.dout, ValueGradient::col(warp)));
        multiply_add<T, S::QUERIES>(
            dk, operand<LEFT, DOWN_COLUMNS>(shared.scores, S::KEYS + KeyGradient::row(warp)),
            operand<RIGHT, DOWN_COLUMNS>(shared.q, KeyGradient::col(warp)));
        __syncthreads();

        if (++head == first_head + heads) head = first_head, first_query -= S::QUERIES;
        if (steps > 1) fetch_queries(head, first_query);
        typename QueryGradient::Part dq{};
        multiply_add<T, S::KEYS>(
            dq, operand<LEFT, ALONG_ROWS>(shared.scores, QueryGradient::row(warp)).shifted(S::KEYS),
            operand<RIGHT, DOWN_COLUMNS>(shared.k, QueryGradient::col(warp)));
        const int dq_row = corner.query + QueryGradient::row(warp), dq_col = QueryGradient::col(warp);
        if (!ordered || turn.take<S::DIM, S::KEYS>(w, batch, corner.head, dq_row, dq_col, job.tile))
            w.dq.add<S::DIM>(dq, corner.head, dq_row, dq_col);
    }
    turn.pass(w);

    wait_for_copies(); // K's and V's, if there was no query to wait for
    dk.scale(p.scale);
    if (EXTRAS) dv.scale(p.dropout.gain);
    if (w.splits > 1) {
        w.dk.add<S::DIM>(dk, flat_kv_head, first_key + KeyGradient::row(warp), KeyGradient::col(warp));
        w.dv.add<S::DIM>(dv, flat_kv_head, first_key + ValueGradient::row(warp), ValueGradient::col(warp));
        return;
    }
    w.inspect(dk);
    dk.template store<T>(shared.k, KeyGradient::row(warp), KeyGradient::col(warp));
    dv.template store<T>(shared.v, ValueGradient::row(warp), ValueGradient::col(warp));
    __syncthreads();
    with_store<FL_E5M2>(p.qk_cast, [&](auto &&store) {
        shared.k.template flush<S::THREADS, T>(fl_head_rows(p.dk, batch, kv_head), first_key, p.mask.k_len,
                                               p.dim, store);
    });
    with_store<FL_E5M2>(p.cast, [&](auto &&store) {
        shared.v.template flush<S::THREADS, T>(fl_head_rows(p.dv, batch, kv_head), first_key, p.mask.k_len,
                                               p.v_dim, store);
    });
}

template <typename T, typename S>
fl_status run(const fl_call *call, const fl_attention_problem &p) {
    const Gpu gpu = gpu_of(call);
    Workspace w;
    FL_TRY(begin_backward(call, p, {S::DIM, STRIP, S::KEYS, gpu.sm_count * S::BLOCKS}, &w));
    const auto schedule = Schedule::in_sections(p.batch * p.kv_heads * w.splits,
                                                (int)fl_ceil_div(p.mask.k_len, S::KEYS), 5 * gpu.sm_count);
    const bool extras = p.dropout.seed || p.deterministic;
    FL_TRY(launch(call,
                  extras ? attention_backward_kernel<T, S, true> : attention_backward_kernel<T, S, false>,
                  {schedule.jobs(), dim3(S::THREADS), sizeof(typename S::Shared), IN_TURN, STATIC_BYTES}, p,
                  w, schedule, ScoreScale(p)));
    return end_backward(call, p, w);
}

} // namespace

fl_status attention_backward(const fl_call *call, const fl_attention_problem &p) {
    return with_type_and_any_width(p.q.dtype, tile_width(p), [&](auto type, auto dim) {
        using T = decltype(type);
        using Roomy = typename Shapes<decltype(dim)::value>::Roomy;
        using Compact = typename Shapes<decltype(dim)::value>::Compact;
        static_assert(Roomy::SHARED_BYTES <= 163 << 10 && Compact::SHARED_BYTES <= 99 << 10);
        return Roomy::SHARED_BYTES <= gpu_of(call).shared_bytes ? run<T, Roomy>(call, p)
                                                                : run<T, Compact>(call, p);
    });
}

} // namespace fl::portable
