// Flash attention on Hopper, backward. A job is a tile of keys. Two warpgroups keep its dK and dV in
// registers, and take a step for each tile of queries that sees it, in each head of its GQA group:
//
//     P^T = exp2(K Q^T - lse);   dS^T = P^T (V dO^T - delta)
//     dV += P^T dO;   dK += dS^T Q;   dQ += dS K
//
// Transposed, P and dS are born in the registers that dV and dK read, and only dS crosses shared memory, for
// dQ. At 256 channels the warpgroups share 64 keys and divide the channels, so P crosses too.
//
// One warp of a third warpgroup plans the jobs and loads the tiles. The consumers' four batches of GEMMs
// alternate on the tensor cores: S and dP for one, then for the other; dV, dK and dQ for one, then for the
// other.
#include "cuda/attention/attention_workspace.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fl::sm90 {
namespace {

constexpr int CONSUMER_WARPS = 8, THREADS = 3 * WARPGROUP, STAGES = 2;
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

static_assert(32 * CONSUMER_WARPS == THREADS - WARPGROUP, "all warpgroups but the producer's consume");
static_assert(registers_fit(3, PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS));

// How the warpgroups divide a [ROWS, COLS] result: by rows if each can have 64.
template <int ROWS, int COLS>
struct Halves {
    static_assert(ROWS == 64 || ROWS == 128, "a wgmma has 64 rows");
    static constexpr bool BY_ROWS = ROWS == 128;
    static constexpr int WIDTH = BY_ROWS ? COLS : COLS / 2;
    using Part = Accumulator<16, WIDTH>;
    static FL_DEVICE int row(int group) { return BY_ROWS ? 64 * group : 0; }
    static FL_DEVICE int col(int group) { return BY_ROWS ? 0 : WIDTH * group; }
};

struct Job {
    int steps; // negative when there are no more jobs
    int batch, kv_head, tile;
    unsigned kept[4]; // a bit for each key that is read
};

struct Step {
    int head, first_query; // `head` counts over the batch
};

template <int DIM_, int QUERIES_, int KEYS_>
struct Shape {
    static constexpr int DIM = DIM_, QUERIES = QUERIES_, KEYS = KEYS_, STRIPS = QUERIES / STRIP;
    using Scores = Halves<KEYS, QUERIES>;
    using KeyGradient = Halves<KEYS, DIM>;
    using QueryGradient = Halves<QUERIES, DIM>;
    static constexpr bool SHARES_KEYS = !Scores::BY_ROWS;
    // Handing dQ to TMA frees the warps sooner than atomics do, where there is room.
    static constexpr bool STAGES_DQ = DIM < 256;
    using QueryTile = Tile<QUERIES, DIM>;
    using KeyTile = Tile<KEYS, DIM>;

    static_assert(QUERIES % STRIP == 0, "a step takes whole strips of the workspace");
    static_assert(KEYS <= 8 * sizeof(Job::kept), "a job has a bit for each key");

    struct Shared {
        KeyTile k, v;
        QueryTile q[STAGES], dout[STAGES];
        // dS^T, then P^T if it is shared. Once `written` ends for a step, every warp has finished reading the
        // buffer of the step before.
        Tile<KEYS, QUERIES> crossing[2][1 + SHARES_KEYS];
        float4 dq[CONSUMER_WARPS][STAGES_DQ ? QueryGradient::WIDTH * 4 : 1];
        Notes notes[STAGES][STRIPS];
        Step steps[STAGES];
        Job job;
        Ring<1, BY_THREADS> job_ring;       // guards job, k and v
        Ring<STAGES, BY_THREADS> step_ring; // guards steps, notes, q and dout
        Barrier written;                    // by every consuming warp, to `crossing`
        Barrier inspection;                 // the Producer's
    };
};

// Softcap and dropout need registers that 128 queries would not leave.
template <int DIM, bool PLAIN>
using ShapeFor = Shape<DIM, DIM == 64 && PLAIN ? 128 : 64, DIM == 256 ? 64 : 128>;

struct Arguments {
    TensorMap q, k, v, dout;
    fl_attention_problem p;
    Workspace w;
    Schedule schedule;
    ScoreScale scale;
};

// ---- Planning ----
//
// L2's throughput bounds this kernel, and it holds Q, dO and dQ for only a few steps, so jobs must pass the
// same queries at the same time.

// Short jobs end so often that a head's, claimed one after another, start together. Long ones go in sections
// of two rounds, which pair the longest with the shortest. On an H100 the two tie at about 2048 keys.
Schedule schedule_for(const fl_attention_problem &p, int heads, int tiles, int sm_count) {
    const fl_mask &mask = p.mask;
    const bool are_short = mask.k_len < 2048 || mask.cu_seqlens_q.data || mask.key_range ||
                           (mask.window > 0 && mask.window < mask.k_len / 2);
    return are_short && (int64_t)heads * tiles > 2 * sm_count
               ? Schedule::head_by_head(heads, tiles, sm_count)
               : Schedule::in_sections(heads, tiles, 2 * sm_count);
}

// The order in which a job visits its tiles of queries.
struct Walk {
    fl_interval tiles;
    int tile, direction;

    // A section's first round starts together, so it walks down from the last query; its second ends
    // together, so it walks up to it. Sliding windows share no end: they start at a multiple of their length,
    // and wrap round.
    FL_DEVICE Walk(fl_interval tiles, bool second_round, bool slides)
        : tiles(tiles), direction(second_round ? 1 : -1) {
        const int length = tiles.end - tiles.first;
        tile = slides ? (tiles.end - 1) / length * length : second_round ? tiles.first : tiles.end - 1;
    }

    FL_DEVICE void advance() {
        tile += direction;
        tile = tile < tiles.first ? tiles.end - 1 : tile == tiles.end ? tiles.first : tile;
    }
};

// Of one tile of queries, counting only the strips that see some of a tile of keys.
template <typename S>
FL_DEVICE Span span_of(const Span *spans, int query_tile, int first_key) {
    Span all = {nothing(), false};
    UNROLLED (i, S::STRIPS) {
        const Span strip = spans[query_tile * S::STRIPS + i];
        if (touches(strip.keys, first_key, S::KEYS)) all.keys = hull(all.keys, strip.keys);
        all.blind |= strip.blind;
    }
    return all;
}

// The tiles of queries that see a tile of keys: their hull, their number, and the hull of all that they see.
struct Audience {
    fl_interval tiles, keys;
    int count;
};

template <typename S>
FL_DEVICE Audience audience_of(const Span *spans, int strips, int first_key) {
    Audience own = {nothing(), nothing(), 0};
    for (int tile = lane_index(); tile < strips / S::STRIPS; tile += 32)
        if (const Span span = span_of<S>(spans, tile, first_key); !is_empty(span.keys))
            own = {hull(own.tiles, {tile, tile + 1}), hull(own.keys, span.keys), own.count + 1};
    return {warp_hull(own.tiles), warp_hull(own.keys), __reduce_add_sync(ALL_LANES, own.count)};
}

// ---- A step's scores: rows are keys, and columns queries ----

// `keys` are those of the thread's two rows, or -1 where a key is not read.
template <int WIDTH>
FL_DEVICE bool all_seen(const Notes *notes, const int (&keys)[2], int first_key) {
    bool seen = (keys[0] | keys[1]) >= 0;
    UNROLLED (i, WIDTH / STRIP) seen &= covers(notes[i].keys[lane_index()], first_key, 16);
    return __all_sync(ALL_LANES, seen);
}

// Calls visit(c, the notes of column c's strip, its index there) on each of the thread's columns.
template <int WIDTH, typename Visit>
FL_DEVICE void for_each_column(const Notes *notes, Visit visit) {
    UNROLLED (c, WIDTH / 4) visit(c, notes[c / (STRIP / 4)], Accumulator<16, WIDTH>::col_of(c % (STRIP / 4)));
}

// Waits for the two GEMMs, and turns S into P as dropout leaves it, and dP into dS. Dropout's gain on dV
// is left for the end of the job.
template <bool CAPPED, bool DROPOUT, int WIDTH>
FL_DEVICE void differentiate(const Arguments &a, Accumulator<16, WIDTH> &s, Accumulator<16, WIDTH> &ds,
                             const Notes *notes, const int (&keys)[2], bool masked, const Step &step,
                             int col) {
    const auto weight_of = [&](float score, float log2_sum) {
        return fast_exp2(score * a.scale.to_log2 - log2_sum);
    };

    // While the second GEMM runs. Masking comes last, since only a branch on the results keeps ptxas from
    // moving the wait ahead of them.
    wait_for_wgmma<1>(s);
    for_each_column<WIDTH>(notes, [&](int c, const Notes &strip, int i) {
        UNROLLED (r, 2) s(r, c) = CAPPED ? a.scale.cap(s(r, c)) : weight_of(s(r, c), strip.log2_sum[i]);
    });
    if (masked)
        for_each_column<WIDTH>(notes, [&](int c, const Notes &strip, int i) {
            const fl_interval seen = strip.keys[i];
            UNROLLED (r, 2)
                if (!contains(seen, keys[r])) s(r, c) = CAPPED ? -INFINITY : 0;
        });

    wait_for_wgmma<0>(s, ds);
    for_each_column<WIDTH>(notes, [&](int c, const Notes &strip, int i) {
        const uint32_t word =
            DROPOUT ? dropout_word(a.p, step.head, step.first_query + col + s.col_of(c)) : 0;
        UNROLLED (r, 2) {
            const bool dropped = DROPOUT && fl_is_dropped(&a.p.dropout, word, keys[r]);
            const float weight = CAPPED ? weight_of(s(r, c), strip.log2_sum[i]) : s(r, c);
            const float slope = CAPPED ? __saturatef(1 - s(r, c) * s(r, c)) : 1;
            const float gain = DROPOUT ? a.p.dropout.gain : 1;
            ds(r, c) = weight * slope * ((dropped ? 0 : ds(r, c)) * gain - strip.delta[i]);
            s(r, c) = dropped ? 0 : weight;
        }
    });
}

// A warp lays its accumulator out as GradientSums does, for TMA to add. Its last addition must
// have finished reading `staged`.
template <int WIDTH>
FL_DEVICE void add_through(float4 (&staged)[4 * WIDTH], const Accumulator<16, WIDTH> &x, float *sums) {
    __syncwarp();
    UNROLLED (j, WIDTH / 8) {
        const float *piece = x.pieces[0][j];
        staged[32 * j + lane_index()] = {piece[0], piece[1], piece[2], piece[3]};
    }
    publish_shared_stores();
    __syncwarp();
    if (elect_one()) add_floats(sums, staged, sizeof staged);
}

// ---- The kernel ----

template <typename T, typename S, bool CAPPED, bool DROPOUT>
__global__ void __launch_bounds__(THREADS, 1) attention_backward_kernel(const __grid_constant__ Arguments a) {
    using Scores = typename S::Scores;
    using KeyGradient = typename S::KeyGradient;
    using QueryGradient = typename S::QueryGradient;
    auto &shared = shared_memory<typename S::Shared>();
    const fl_attention_problem &p = a.p;
    const Workspace &w = a.w;
    const bool ordered = p.deterministic;

    if (threadIdx.x == 0) {
        shared.job_ring.init(2), shared.step_ring.init(2);
        shared.written.init(CONSUMER_WARPS), shared.inspection.init(1);
    }
    begin_pipeline();

    if (warpgroup_index() == 2) {
        // ---- Producer ----
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp_index() % 4 > 0) return;
        Producer producer(shared.inspection);
        Tickets tickets(w.jobs_taken);
        const int heads = p.heads / p.kv_heads / w.splits;

        for (unsigned jobs = 0, steps = 0;; jobs++) {
            if (tickets.current() >= a.schedule.jobs())
                return producer.fill(shared.job_ring, jobs, 0,
                                     [&](int, Barrier &) { shared.job.steps = -1; });
            const Schedule::Job job = a.schedule.job(tickets.current());
            const int batch = job.head / w.splits / p.kv_heads;
            const Place keys_at = {batch, job.head / w.splits - batch * p.kv_heads, job.tile * S::KEYS};
            if (elect_one()) S::KeyTile::prefetch(a.k, keys_at), S::KeyTile::prefetch(a.v, keys_at);

            const Span *spans = w.spans + batch * w.strips;
            const Audience audience = audience_of<S>(spans, w.strips, keys_at.row);
            // Bit i tells whether the key in row 32 i + lane is read.
            unsigned kept = 0;
            bool dirty = false;
            UNROLLED (i, S::KEYS / 32) {
                const int key = keys_at.row + 32 * i + lane_index();
                const bool is_read = contains(audience.keys, key) && !is_hidden(p.mask, batch, key);
                kept |= is_read << i, dirty |= !is_read && key < p.mask.k_len;
            }
            // In a fixed order, hidden keys must still take their turns.
            const int count = __any_sync(ALL_LANES, kept) || ordered ? audience.count * heads : 0;

            const auto load_keys = [&] {
                Job posted = {count, batch, keys_at.head, job.tile};
                UNROLLED (i, S::KEYS / 32) posted.kept[i] = __ballot_sync(ALL_LANES, kept >> i & 1);
                producer.fill(
                    shared.job_ring, jobs, count ? 2 * sizeof(typename S::KeyTile) : 0,
                    [&](int, Barrier &landed) {
                        shared.job = posted;
                        if (count) shared.k.load(a.k, keys_at, landed), shared.v.load(a.v, keys_at, landed);
                    },
                    count && __any_sync(ALL_LANES, dirty),
                    [&](int) {
                        const auto unread = [&](int row) { return !(kept >> row / 32 & 1); };
                        shared.k.zero_rows(unread), shared.v.zero_rows(unread);
                    });
            };

            const bool slides = count > 0 && p.mask.window > 0 && audience.count * S::QUERIES > p.mask.window;
            const bool second_round = job.rank >= gridDim.x && a.schedule.single_heads == 0;
            Walk walk(audience.tiles, second_round, slides);
            for (int left = count; left > 0; walk.advance()) {
                const int tile = walk.tile;
                const Span span = span_of<S>(spans, tile, keys_at.row);
                if (is_empty(span.keys)) continue;
                for (int head = job.head * heads; head < (job.head + 1) * heads; head++, left--) {
                    const Place at = {batch, head - batch * p.heads, tile * S::QUERIES};
                    if (left == 1) tickets.claim();
                    producer.fill(
                        shared.step_ring, steps++,
                        2 * sizeof(typename S::QueryTile) + S::STRIPS * sizeof(Notes),
                        [&](int stage, Barrier &landed) {
                            shared.steps[stage] = {head, at.row};
                            shared.q[stage].load(a.q, at, landed);
                            shared.dout[stage].load(a.dout, at, landed);
                            load_bytes(shared.notes[stage],
                                       w.notes + (int64_t)head * w.strips + tile * S::STRIPS,
                                       S::STRIPS * sizeof(Notes), landed);
                        },
                        span.blind,
                        [&](int stage) {
                            const auto blind = [&](int row) {
                                return is_empty(shared.notes[stage][row / STRIP].keys[row % STRIP]);
                            };
                            shared.q[stage].zero_rows(blind), shared.dout[stage].zero_rows(blind);
                        });
                    // The previous job still holds K and V, so the first step's queries go ahead of them.
                    if (left == count) load_keys();
                }
            }
            if (count == 0) tickets.claim(), load_keys();
        }
    } else {
        // ---- Consumers ----
        grow_registers<CONSUMER_REGISTERS>();
        const int group = warpgroup_index(), warp_row = warp_index() % 4 * 16;
        const int key_row = Scores::row(group) + warp_row;
        const Baton<2, !S::SHARES_KEYS> baton(group);
        Turn turn;

        for (unsigned jobs = 0, step = 0;; jobs++) {
            shared.job_ring.wait(jobs);
            const int steps = uniform(shared.job.steps);
            if (steps < 0) break;
            const int first_key = uniform(shared.job.tile) * S::KEYS + key_row;
            typename KeyGradient::Part dk{}, dv{};
            int keys[2];
            UNROLLED (r, 2)
                keys[r] = shared.job.kept[key_row / 32] >> (key_row % 32 + dk.row_of(r)) & 1
                              ? first_key + dk.row_of(r)
                              : -1;

            for (const unsigned end = step + steps; step != end; step++) {
                const auto &q = shared.q[step % STAGES], &dout = shared.dout[step % STAGES];
                const Notes *notes = shared.notes[step % STAGES] + Scores::col(group) / STRIP;
                auto &crossing = shared.crossing[step % 2];

                typename Scores::Part s, ds;
                shared.step_ring.wait(step);
                baton.take();
                start_wgmma<T, S::DIM>(s, shared.k.rows(Scores::row(group)), q.rows(Scores::col(group)),
                                       false);
                start_wgmma<T, S::DIM>(ds, shared.v.rows(Scores::row(group)), dout.rows(Scores::col(group)),
                                       false);
                baton.pass();

                const bool masked = !all_seen<Scores::WIDTH>(notes, keys, first_key);
                differentiate<CAPPED, DROPOUT>(a, s, ds, notes, keys, masked, shared.steps[step % STAGES],
                                               Scores::col(group));

                Rounded<Scores::WIDTH> weights, slopes;
                weights.template assign<T>(s), slopes.template assign<T>(ds);
                crossing[0].store(slopes, key_row, Scores::col(group));
                if constexpr (S::SHARES_KEYS) crossing[1].store(weights, key_row, Scores::col(group));
                publish_shared_stores();
                __syncwarp();
                if (elect_one()) shared.written.arrive();

                const Step at = shared.steps[step % STAGES];
                typename QueryGradient::Part dq;
                const auto start_dq = [&] {
                    shared.written.wait(step);
                    start_wgmma<T, S::KEYS>(dq, crossing[0].columns(QueryGradient::row(group)),
                                            shared.k.columns(QueryGradient::col(group)), false);
                };
                if constexpr (S::SHARES_KEYS) {
                    start_dq();
                    start_wgmma<T, S::QUERIES>(dv, crossing[1].rows(), dout.columns(KeyGradient::col(group)),
                                               true);
                    start_wgmma<T, S::QUERIES>(dk, crossing[0].rows(), q.columns(KeyGradient::col(group)),
                                               true);
                    wait_for_wgmma<2>(dq);
                } else {
                    baton.take();
                    start_wgmma<T, S::QUERIES>(dv, weights, dout.columns(), true);
                    start_wgmma<T, S::QUERIES>(dk, slopes, q.columns(), true);
                    start_dq();
                    baton.pass();
                    wait_for_wgmma<1>(dv, dk, weights, slopes);
                    shared.step_ring.release(step);
                    wait_for_wgmma<0>(dq);
                }

                const int dq_row = at.first_query + QueryGradient::row(group) + warp_row,
                          dq_col = QueryGradient::col(group);
                if constexpr (S::STAGES_DQ) {
                    if (ordered)
                        wait_for_additions_to_land();
                    else
                        wait_for_additions_to_read();
                }
                if (!ordered || turn.take<S::DIM, S::KEYS>(w, shared.job.batch, at.head, dq_row, dq_col,
                                                           shared.job.tile)) {
                    if constexpr (S::STAGES_DQ)
                        add_through(shared.dq[4 * group + warp_row / 16], dq,
                                    w.dq.piece_at<S::DIM>(at.head, dq_row, dq_col));
                    else
                        w.dq.add<S::DIM>(dq, at.head, dq_row, dq_col);
                }
                if constexpr (S::SHARES_KEYS) {
                    wait_for_wgmma<0>(dv, dk);
                    shared.step_ring.release(step);
                }
            }

            const int batch = shared.job.batch, kv_head = shared.job.kv_head, col = KeyGradient::col(group);
            shared.job_ring.release(jobs);
            if (ordered) wait_for_additions_to_land(), turn.pass(w);
            dk.scale(p.scale);
            if (DROPOUT) dv.scale(p.dropout.gain);
            if (w.splits > 1) {
                w.dk.add<S::DIM>(dk, batch * p.kv_heads + kv_head, first_key, col);
                w.dv.add<S::DIM>(dv, batch * p.kv_heads + kv_head, first_key, col);
            } else {
                w.inspect(dk);
                store_rows<T>(dk, fl_head_rows(p.dk, batch, kv_head), first_key, col, p.mask.k_len, p.dim);
                store_rows<T>(dv, fl_head_rows(p.dv, batch, kv_head), first_key, col, p.mask.k_len, p.dim);
            }
        }
        wait_for_additions_to_land();
    }
}

template <typename T, int DIM, bool CAPPED, bool DROPOUT>
fl_status run(const fl_call *call, const fl_attention_problem &p) {
    using S = ShapeFor<DIM, !CAPPED && !DROPOUT>;
    const Gpu gpu = gpu_of(call);
    Workspace w;
    FL_TRY(begin_backward(call, p, {S::DIM, S::QUERIES, S::KEYS, gpu.sm_count}, &w));
    Arguments a = {
        .q = {},
        .k = {},
        .v = {},
        .dout = {},
        .p = p,
        .w = w,
        .schedule = schedule_for(p, p.batch * p.kv_heads * w.splits, (int)fl_ceil_div(p.mask.k_len, S::KEYS),
                                 gpu.sm_count),
        .scale = ScoreScale(p),
    };
    FL_TRY(S::QueryTile::map(call, p.q, query_extent(p), &a.q));
    FL_TRY(S::QueryTile::map(call, p.dout, query_extent(p), &a.dout));
    FL_TRY(S::KeyTile::map(call, p.k, key_extent(p), &a.k));
    FL_TRY(S::KeyTile::map(call, p.v, key_extent(p), &a.v));

    FL_TRY(launch(call, attention_backward_kernel<T, S, CAPPED, DROPOUT>,
                  persistent_grid<typename S::Shared>(gpu, a.schedule.jobs(), THREADS), a));
    return end_backward(call, p, w);
}

} // namespace

fl_status attention_backward(const fl_call *call, const fl_attention_problem &p) {
    return with_type_and_dim(p, [&](auto type, auto dim) {
        using T = decltype(type);
        constexpr int DIM = dim.value;
        if (p.softcap > 0)
            return p.dropout.seed ? run<T, DIM, true, true>(call, p) : run<T, DIM, true, false>(call, p);
        return p.dropout.seed ? run<T, DIM, false, true>(call, p) : run<T, DIM, false, false>(call, p);
    });
}

} // namespace fl::sm90
