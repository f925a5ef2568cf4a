// Flash attention, backward. A first kernel writes a note on each query. In the main one a block owns a tile
// of keys, keeps their dK and dV in registers, and walks the queries that see them, over every head of the
// group:
//
//     P = exp2(Q K^T - lse);   dS = P (dO V^T - delta)       both rounded into shared memory
//     dV += P^T dO;   dK += dS^T Q
//     dQ += dS K                                             by atomics, while the next Q and dO arrive
//
// The warps divide each product into near-square parts, which keeps ldmatrix traffic lowest. When there are
// too few blocks to fill the GPU, a group's heads are split among several, and dK and dV take atomics too.
#include "cuda/attention.cuh"
#include "cuda/attention_sums.cuh"

namespace fl {
namespace {

// What a query needs besides its rows of Q and dO. All zeros describes one that sees nothing.
struct alignas(16) Note {
    float log2_sum, delta; // delta = sum(dO O)
    fl_interval keys;      // ignoring key_mask, which the owner of each key applies
};

constexpr int STRIP = 32; // queries that share a span

template <int DIM>
struct Workspace {
    Note *notes;        // [batch x heads, dq.padded_rows]
    fl_interval *spans; // [batch, dq.padded_rows / STRIP]: the keys that any query of a strip sees
    GradientSums<DIM> dq, dk, dv;
    int splits; // of a group of heads; dk and dv exist if there are several
};

// How WARPS warps divide a [ROWS, COLS] result.
template <int ROWS, int COLS, int WARPS>
struct Division {
    static constexpr int AREA = ROWS * COLS / WARPS, HEIGHT = AREA >= 32 * 32 ? 32 : 16,
                         WIDTH = AREA / HEIGHT;
    using Part = Accumulator<HEIGHT, WIDTH>;
    static FL_DEVICE int row(unsigned warp) { return warp % (ROWS / HEIGHT) * HEIGHT; }
    static FL_DEVICE int col(unsigned warp) { return warp / (ROWS / HEIGHT) * WIDTH; }
};

template <int DIM_, int QUERIES_, int KEYS_, int WARPS_>
struct Shape {
    static constexpr int DIM = DIM_, QUERIES = QUERIES_, KEYS = KEYS_, WARPS = WARPS_, THREADS = 32 * WARPS;
    static constexpr int BLOCKS = 8 / WARPS; // on a multiprocessor, at 255 registers a thread
    using Scores = Division<QUERIES, KEYS, WARPS>;
    using KeyGradient = Division<KEYS, DIM, WARPS>;
    using QueryGradient = Division<QUERIES, DIM, WARPS>;

    struct Shared {
        Tile<KEYS, DIM> k, v; // and at the end, their gradients
        Tile<QUERIES, DIM> q, dout;
        Tile<QUERIES, (KEYS < 64 ? 64 : KEYS)> p, ds;
        Note notes[QUERIES];
    };
    static constexpr int SHARED_BYTES = sizeof(Shared) + STATIC_SHARED_BYTES;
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
struct Shapes<256> {
    using Roomy = Shape<256, 64, 64, 8>;
    using Compact = Shape<256, 32, 32, 4>;
};

// A block takes a strip of one head, with eight lanes to a query. It also zeroes the strip's dQ.
template <typename T, int DIM>
__global__ void __launch_bounds__(8 * STRIP)
    notes_kernel(const __grid_constant__ fl_attention_problem p, const Workspace<DIM> w) {
    const unsigned strips = w.dq.padded_rows / STRIP;
    const int head = blockIdx.x % p.heads, strip = blockIdx.x / p.heads % strips,
              batch = blockIdx.x / p.heads / strips;
    const int flat_head = batch * p.heads + head, query = strip * STRIP + threadIdx.x / 8;

    const fl_interval keys =
        query < p.mask.q_len ? fl_visible_keys(&p.mask, batch, query, {0, p.mask.k_len}) : fl_interval{};
    Note note = {};
    const float lse = query < p.mask.q_len ? p.lse[flat_head * p.mask.q_len + query] : -INFINITY;
    if (lse != -INFINITY) {
        UNROLLED (j, DIM / 64) {
            const int col = 64 * j + threadIdx.x % 8 * WIDE;
            if (col >= p.dim) break;
            const Vec<WIDE> out = load<T, WIDE>(fl_head_rows(p.out, batch, head), query, col);
            const Vec<WIDE> dout = load<T, WIDE>(fl_head_rows(p.dout, batch, head), query, col);
            UNROLLED (i, WIDE) note.delta += out[i] * dout[i];
        }
        note.log2_sum = lse * FL_LOG2E;
        note.keys = keys;
    }
    note.delta = reduce_lanes(note.delta, 8, Sum{});
    if (threadIdx.x % 8 == 0) w.notes[(int64_t)flat_head * w.dq.padded_rows + query] = note;

    float4 *dq = (float4 *)w.dq.piece_at(flat_head, strip * STRIP, 0);
    UNROLLED (j, DIM / 32) dq[j * 8 * STRIP + threadIdx.x] = {};

    if (head > 0) return;
    const fl_interval span = block_hull<STRIP / 4>(keys);
    if (threadIdx.x == 0) w.spans[batch * strips + strip] = span;
}

// Queries that see nothing become zeros, since their P of zero would not cancel a NaN in Q or dO.
template <typename S>
FL_DEVICE void wait_for_queries(typename S::Shared &shared) {
    wait_for_own_copies();
    const bool blind = threadIdx.x < S::QUERIES && is_empty(shared.notes[threadIdx.x].keys);
    if (!__syncthreads_or(blind)) return;
    if (blind) shared.q.zero_row(threadIdx.x), shared.dout.zero_row(threadIdx.x);
    __syncthreads();
}

// Writes the warp's part of P and dS. PLAIN means no softcap and nothing to mask: without their branches, the
// exponentials overlap the second product. `kept` has a bit for each of the warp's keys that key_mask keeps.
template <typename T, typename S, bool PLAIN>
FL_DEVICE void score_gradients(typename S::Shared &shared, ScoreScale scale, int warp, int first_key,
                               unsigned kept) {
    const int row = S::Scores::row(warp), col = S::Scores::col(warp);
    typename S::Scores::Part s{}, ds;
    UNROLLED (r, s.OWN_ROWS)
        UNROLLED (c, s.OWN_COLS) ds(r, c) = -shared.notes[row + s.row_of(r)].delta;
    multiply_add<T, S::DIM>(s, operand<LEFT, ALONG_ROWS>(shared.q, row),
                            operand<RIGHT, ALONG_ROWS>(shared.k, col));
    multiply_add<T, S::DIM>(ds, operand<LEFT, ALONG_ROWS>(shared.dout, row),
                            operand<RIGHT, ALONG_ROWS>(shared.v, col));

    if (!PLAIN && scale.capped())
        UNROLLED (r, s.OWN_ROWS)
            UNROLLED (c, s.OWN_COLS) s(r, c) = scale.cap(s(r, c)), ds(r, c) *= 1 - s(r, c) * s(r, c);
    UNROLLED (r, s.OWN_ROWS) {
        const Note note = shared.notes[row + s.row_of(r)];
        if (!PLAIN) s.hide(r, 0, bits_of(note.keys, first_key + col) & kept);
        UNROLLED (c, s.OWN_COLS) ds(r, c) *= s(r, c) = fast_exp2(s(r, c) * scale.to_log2 - note.log2_sum);
    }
    s.template store<T>(shared.p, row, col);
    ds.template store<T>(shared.ds, row, col);
}

// The queries that see any of a tile's keys, in whole strips, and the hull of all that they see.
struct Audience {
    fl_interval queries, keys;
};

template <typename S>
FL_DEVICE Audience audience_of(const fl_interval *spans, int strips, int first_key) {
    fl_interval queries = nothing(), keys = nothing();
    for (int strip = threadIdx.x; strip < strips; strip += S::THREADS) {
        if (!touches(spans[strip], first_key, S::KEYS)) continue;
        queries = hull(queries, {strip * STRIP, (strip + 1) * STRIP});
        keys = hull(keys, spans[strip]);
    }
    return {block_hull<S::WARPS>(queries), block_hull<S::WARPS>(keys)};
}

template <typename T, typename S>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS)
    attention_backward_kernel(const __grid_constant__ fl_attention_problem p, const Workspace<S::DIM> w,
                              const Schedule schedule, const ScoreScale scale) {
    using Scores = typename S::Scores;
    using KeyGradient = typename S::KeyGradient;
    using QueryGradient = typename S::QueryGradient;
    extern __shared__ __align__(128) char shared_bytes[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(shared_bytes);

    const Schedule::Job job = schedule.job();
    const int flat_kv_head = uniform(job.head / w.splits), batch = uniform(flat_kv_head / p.kv_heads);
    const int kv_head = flat_kv_head - batch * p.kv_heads, heads = uniform(p.heads / p.kv_heads / w.splits);
    const int first_head = job.head * heads - batch * p.heads;
    const int warp = warp_index(), first_key = job.tile * S::KEYS, strips = w.dq.padded_rows / STRIP;

    // Keys outside the hull or hidden by key_mask are read as zeros, so they can hold anything.
    const Audience audience = audience_of<S>(w.spans + batch * strips, strips, first_key);
    const uint8_t *key_mask = key_mask_of(p.mask, batch);
    const auto is_read = [&](int key) {
        return contains(audience.keys, key) && (!key_mask || key_mask[key]);
    };
    shared.k.template fetch<S::THREADS>(fl_head_rows(p.k, batch, kv_head), first_key, p.dim, is_read);
    shared.v.template fetch<S::THREADS>(fl_head_rows(p.v, batch, kv_head), first_key, p.dim, is_read);
    static_assert(Scores::WIDTH <= 32, "a word has a bit for each of the warp's keys");
    const unsigned kept =
        __ballot_sync(ALL_LANES, is_read(first_key + Scores::col(warp) + lane_index() % Scores::WIDTH));

    const auto fetch_queries = [&](int head, int first) {
        const auto exists = [&](int query) { return query < p.mask.q_len; };
        shared.q.template fetch<S::THREADS>(fl_head_rows(p.q, batch, head), first, p.dim, exists);
        shared.dout.template fetch<S::THREADS>(fl_head_rows(p.dout, batch, head), first, p.dim, exists);
        if (const int query = first + threadIdx.x; threadIdx.x < S::QUERIES)
            copy_async(shared_address(&shared.notes[threadIdx.x]),
                       w.notes + (int64_t)(batch * p.heads + head) * w.dq.padded_rows + query, exists(query));
    };

    // The walk starts from the last queries, so that blocks that start together share them in L2.
    const int tiles =
        __syncthreads_or(kept) ? (audience.queries.end - audience.queries.first - 1) / S::QUERIES + 1 : 0;
    int head = first_head, first_query = audience.queries.first + (tiles - 1) * S::QUERIES;
    if (tiles > 0) fetch_queries(head, first_query);

    typename KeyGradient::Part dk{}, dv{};
    for (int steps = tiles * heads; steps > 0; steps--) {
        wait_for_queries<S>(shared);
        const fl_interval keys = shared.notes[Scores::row(warp) + lane_index() % Scores::HEIGHT].keys;
        const bool plain = !scale.capped() && covers(keys, first_key + Scores::col(warp), Scores::WIDTH) &&
                           kept == ALL_LANES;
        if (__all_sync(ALL_LANES, plain))
            score_gradients<T, S, true>(shared, scale, warp, first_key, kept);
        else
            score_gradients<T, S, false>(shared, scale, warp, first_key, kept);
        __syncthreads();

        multiply_add<T, S::QUERIES>(dv, operand<LEFT, DOWN_COLUMNS>(shared.p, KeyGradient::row(warp)),
                                    operand<RIGHT, DOWN_COLUMNS>(shared.dout, KeyGradient::col(warp)));
        multiply_add<T, S::QUERIES>(dk, operand<LEFT, DOWN_COLUMNS>(shared.ds, KeyGradient::row(warp)),
                                    operand<RIGHT, DOWN_COLUMNS>(shared.q, KeyGradient::col(warp)));
        __syncthreads();

        const int flat_head = batch * p.heads + head, dq_row = first_query + QueryGradient::row(warp);
        if (++head == first_head + heads) head = first_head, first_query -= S::QUERIES;
        if (steps > 1) fetch_queries(head, first_query);
        typename QueryGradient::Part dq{};
        multiply_add<T, S::KEYS>(dq, operand<LEFT, ALONG_ROWS>(shared.ds, QueryGradient::row(warp)),
                                 operand<RIGHT, DOWN_COLUMNS>(shared.k, QueryGradient::col(warp)));
        w.dq.add(dq, flat_head, dq_row, QueryGradient::col(warp));
    }

    wait_for_copies(); // K's and V's, if there was no query to wait for
    UNROLLED (r, dk.OWN_ROWS)
        UNROLLED (c, dk.OWN_COLS) dk(r, c) *= p.scale;
    if (w.splits > 1) {
        w.dk.add(dk, flat_kv_head, first_key + KeyGradient::row(warp), KeyGradient::col(warp));
        w.dv.add(dv, flat_kv_head, first_key + KeyGradient::row(warp), KeyGradient::col(warp));
        return;
    }
    dk.template store<T>(shared.k, KeyGradient::row(warp), KeyGradient::col(warp));
    dv.template store<T>(shared.v, KeyGradient::row(warp), KeyGradient::col(warp));
    __syncthreads();
    shared.k.template flush<S::THREADS>(fl_head_rows(p.dk, batch, kv_head), first_key, p.mask.k_len, p.dim);
    shared.v.template flush<S::THREADS>(fl_head_rows(p.dv, batch, kv_head), first_key, p.mask.k_len, p.dim);
}

// Under a causal mask, it takes about two blocks for each place on the GPU to pair long ones with short ones.
int splits_for(int64_t blocks, int group, int places) {
    int splits = 1;
    while (splits < group && (group % splits != 0 || 4 * blocks * splits < 7 * places)) splits++;
    return splits;
}

template <typename T, typename S>
fl_status run(const fl_call *call, const fl_attention_problem &p) {
    static_assert(GradientSums<S::DIM>::ROW_MULTIPLE == STRIP && S::QUERIES % STRIP == 0);
    const Gpu gpu = gpu_of(call);
    const int heads = p.batch * p.heads, kv_heads = p.batch * p.kv_heads,
              tiles = (int)fl_ceil_div(p.mask.k_len, S::KEYS);

    Workspace<S::DIM> w;
    w.splits = splits_for((int64_t)kv_heads * tiles, p.heads / p.kv_heads, gpu.multiprocessors * S::BLOCKS);
    w.dq.padded_rows = (int)fl_round_up(p.mask.q_len, STRIP);
    w.dk.padded_rows = w.dv.padded_rows = w.splits > 1 ? (int)fl_round_up(p.mask.k_len, STRIP) : 0;
    const int64_t strips = w.dq.padded_rows / STRIP;
    const size_t bytes[] = {heads * strips * STRIP * sizeof(Note), p.batch * strips * sizeof(fl_interval),
                            w.dq.bytes(heads), 2 * w.dk.bytes(kv_heads)};
    void *pieces[4];
    FL_TRY(fl_reserve(call, 4, bytes, pieces));
    w.notes = (Note *)pieces[0], w.spans = (fl_interval *)pieces[1];
    w.dq.data = (float *)pieces[2], w.dk.data = (float *)pieces[3];
    w.dv.data = w.dk.data + w.dk.bytes(kv_heads) / sizeof(float);

    if (w.dk.data)
        FL_TRY(check_cuda(call->context, cudaMemsetAsync(w.dk.data, 0, bytes[3], stream_of(call)),
                          "zeroing sums"));
    FL_TRY(launch(call, notes_kernel<T, S::DIM>, {heads * strips, dim3(8 * STRIP)}, p, w));
    const Schedule schedule(gpu, kv_heads * w.splits, tiles, 1);
    FL_TRY(launch(call, attention_backward_kernel<T, S>,
                  {schedule.blocks(), dim3(S::THREADS), sizeof(typename S::Shared)}, p, w, schedule,
                  ScoreScale(p)));

    const Extent queries = {p.batch, p.mask.q_len, p.heads, p.dim},
                 keys = {p.batch, p.mask.k_len, p.kv_heads, p.dim};
    FL_TRY(round_sums<T>(call, w.dq, p.dq, queries, p.scale));
    FL_TRY(round_sums<T>(call, w.dk, p.dk, keys, 1));
    return round_sums<T>(call, w.dv, p.dv, keys, 1);
}

} // namespace

fl_status attention_backward(const fl_call *call, const fl_attention_problem *p) {
    return with_half_type(p->q.dtype, [&](auto type) {
        return with_tile_dim(p->dim, [&](auto dim) {
            using T = decltype(type);
            using Roomy = typename Shapes<decltype(dim)::value>::Roomy;
            using Compact = typename Shapes<decltype(dim)::value>::Compact;
            static_assert(Roomy::SHARED_BYTES <= 163 << 10 && Compact::SHARED_BYTES <= 99 << 10);
            return Roomy::SHARED_BYTES <= gpu_of(call).shared_bytes ? run<T, Roomy>(call, *p)
                                                                    : run<T, Compact>(call, *p);
        });
    });
}

} // namespace fl
