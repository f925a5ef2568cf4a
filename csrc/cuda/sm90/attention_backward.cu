// Flash attention on Hopper, backward. A job is a tile of keys. Two warpgroups keep its dK and dV in
// registers, and take a step for each tile of queries that sees it, in each head of its GQA group:
//
//     P^T = exp2(K Q^T - lse);   dS^T = P^T (V dO^T - delta)
//     dV += P^T dO;   dK += dS^T Q;   dQ += dS K
//
// Transposed, P and dS are born in the registers that dV and dK read, and only dS crosses shared memory, for
// dQ. At 256 channels the warpgroups share 64 keys and divide the channels, so P crosses too. At 512, two
// such blocks divide them again; see attention_twins.cuh.
//
// One warp of a third warpgroup plans the jobs and loads the tiles. The consumers' four batches of GEMMs
// alternate on the tensor cores: S and dP for one, then for the other; dV, dK and dQ for one, then for the
// other. With keys of 192, dK and dV leave registers for only one more result, so the GEMMs run one or two at
// a time, and the warpgroups fill each other's gaps with no fixed turns. On an H100, turns were no faster.
#include "cuda/sm90/attention_twins.cuh"
#include "cuda/sm90/attention_walk.cuh"

namespace fl::sm90 {
namespace {

constexpr int CONSUMER_WARPS = 8, THREADS = 3 * WARPGROUP, STAGES = 2;
constexpr int LAST_PANEL = 128; // the first of its columns, in a head of 192

static_assert(32 * CONSUMER_WARPS == THREADS - WARPGROUP, "all warpgroups but the producer's consume");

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

template <int WIDTH_, int QUERIES_, int KEYS_>
struct Shape {
    static constexpr int WIDTH = WIDTH_, QUERIES = QUERIES_, KEYS = KEYS_, STRIPS = QUERIES / STRIP;
    static constexpr int BLOCKS = slices_of(WIDTH);                                 // of a job
    static constexpr int DIM = WIDTH / BLOCKS, V_DIM = value_width(WIDTH) / BLOCKS; // a block's channels
    static constexpr bool PAIRED = BLOCKS == 2, CROWDED = DIM == 192;
    static constexpr int PRODUCER_REGISTERS = PAIRED ? 56 : 40, CONSUMER_REGISTERS = PAIRED ? 224 : 232;
    using Scores = Halves<KEYS, QUERIES>;
    using KeyGradient = Halves<KEYS, DIM>;
    using ValueGradient = Halves<KEYS, V_DIM>;
    // Half of 192 channels would start inside a panel, so their last 64 are a GEMM of their own.
    using QueryGradient = Halves<QUERIES, CROWDED ? LAST_PANEL : DIM>;
    using LastPanel = Halves<QUERIES, 64>;
    static constexpr bool SHARES_KEYS = !Scores::BY_ROWS;
    static_assert(!SHARES_KEYS || DIM == V_DIM, "a warpgroup's dK and dV start at one column");
    // Handing dQ to TMA frees the warps sooner than atomics do, where there is room.
    static constexpr bool STAGES_DQ = DIM < 256;
    using QueryTile = Tile<QUERIES, DIM>;
    using KeyTile = Tile<KEYS, DIM>;
    using ValueTile = Tile<KEYS, V_DIM>;
    using OutTile = Tile<QUERIES, V_DIM>;

    static_assert(registers_fit(3, PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS));
    static_assert(QUERIES % STRIP == 0, "a step takes whole strips of the workspace");
    static_assert(KEYS <= 8 * sizeof(Job::kept), "a job has a bit for each key");

    struct Shared {
        KeyTile k;
        ValueTile v;
        QueryTile q[STAGES];
        OutTile dout[STAGES];
        // dS^T, then P^T if it is shared. Once `written` ends for a step, every warp has finished reading the
        // buffer of the step before. All of them together are the Twins' inbox.
        Tile<KEYS, QUERIES> crossing[2][1 + SHARES_KEYS];
        float4 dq[CONSUMER_WARPS][STAGES_DQ ? QueryGradient::WIDTH * 4 : 1];
        Notes notes[STAGES][STRIPS];
        Step steps[STAGES];
        Job job;
        Ring<1, BY_THREADS> job_ring;       // guards job, k and v
        Ring<STAGES, BY_THREADS> step_ring; // guards steps, notes, q and dout
        Barrier written;                    // by every consuming warp, to `crossing`
        Barrier inspection;                 // the Producer's
        Twins twins;
    };

    static FL_DEVICE int first_col() { return PAIRED ? Twins::rank() * DIM : 0; }

    // A side of a GEMM, as a block of this shape must address it.
    template <typename Operand>
    static FL_DEVICE Operand own(Operand x) {
        return PAIRED ? x.within_block() : x;
    }
};

// Softcap and dropout need registers that 128 queries would not leave, nor would keys of 192.
template <int WIDTH, bool PLAIN>
using ShapeFor = std::conditional_t<WIDTH == 192 && !PLAIN, Shape<256, 64, 64>,
                                    Shape<WIDTH, WIDTH == 64 && PLAIN ? 128 : 64, WIDTH >= 256 ? 64 : 128>>;

// For narrow heads under a short window in both directions, which reaches only a little way into the tiles of
// queries on either side of a job's own.
constexpr int SHORT_WINDOW = 128;
using ShapeForShortWindows = Shape<64, 64, 128>;

struct Arguments {
    TensorMap q, k, v, dout;
    fl_attention_problem p;
    Workspace w;
    Schedule schedule;
    ScoreScale scale;
};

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

FL_DEVICE float weight_of(const Arguments &a, float score, float log2_sum) {
    return fast_exp2(score * a.scale.to_log2 - log2_sum);
}

// Turns S into P, or with a softcap only caps it. Masking comes last, since only a branch on the results
// keeps ptxas from moving the next wait ahead of them.
template <bool CAPPED, int WIDTH>
FL_DEVICE void exponentiate(const Arguments &a, Accumulator<16, WIDTH> &s, const Notes *notes,
                            const int (&keys)[2], bool masked) {
    for_each_column<WIDTH>(notes, [&](int c, const Notes &strip, int i) {
        UNROLLED (r, 2) s(r, c) = CAPPED ? a.scale.cap(s(r, c)) : weight_of(a, s(r, c), strip.log2_sum[i]);
    });
    if (masked)
        for_each_column<WIDTH>(notes, [&](int c, const Notes &strip, int i) {
            const fl_interval seen = strip.keys[i];
            UNROLLED (r, 2)
                if (!contains(seen, keys[r])) s(r, c) = CAPPED ? -INFINITY : 0;
        });
}

// Turns dP into dS, given a P that has been rounded.
template <typename T, int WIDTH>
FL_DEVICE void differentiate_rounded(Rounded<WIDTH> &weights, Accumulator<16, WIDTH> &ds,
                                     const Notes *notes) {
    for_each_column<WIDTH>(notes, [&](int c, const Notes &strip, int i) {
        UNROLLED (r, 2) {
            const float2 pair = unpack_pair<T>(weights.pair(r, c / 2));
            ds(r, c) = (c % 2 ? pair.y : pair.x) * (ds(r, c) - strip.delta[i]);
        }
    });
}

// Bit 2 c + r tells whether dropout removes the weight at (r, c). If MASKED, a strip that sees none of the
// warp's 16 keys makes no draws.
template <int WIDTH, bool MASKED>
FL_DEVICE unsigned dropped_bits(const fl_attention_problem &p, const Notes *notes, const int (&keys)[2],
                                int first_key, int head, int first_query) {
    static_assert(WIDTH <= 64, "a thread has at most 32 weights");
    unsigned bits = 0;
    UNROLLED (i, WIDTH / STRIP) {
        if (MASKED && !__any_sync(ALL_LANES, touches(notes[i].keys[lane_index()], first_key, 16))) continue;
        const uint32_t lanes_word = dropout_word(p, head, first_query + STRIP * i + lane_index());
        UNROLLED (c, STRIP / 4) {
            const uint32_t word = __shfl_sync(ALL_LANES, lanes_word, Accumulator<16, WIDTH>::col_of(c));
            UNROLLED (r, 2)
                if (fl_is_dropped(&p.dropout, word, keys[r])) bits |= 1u << (2 * (STRIP / 4 * i + c) + r);
        }
    }
    return bits;
}

// After exponentiate(), makes P as dropout leaves it, and turns dP into dS. Dropout's gain on dV
// is left for the end of the job.
template <bool CAPPED, bool DROPOUT, int WIDTH, typename IsDropped>
FL_DEVICE void differentiate(const Arguments &a, Accumulator<16, WIDTH> &s, Accumulator<16, WIDTH> &ds,
                             const Notes *notes, IsDropped is_dropped) {
    for_each_column<WIDTH>(notes, [&](int c, const Notes &strip, int i) {
        UNROLLED (r, 2) {
            const bool dropped = DROPOUT && is_dropped(r, c);
            const float weight = CAPPED ? weight_of(a, s(r, c), strip.log2_sum[i]) : s(r, c);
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

// Applies RoPE to a warp's dK, which spares a pass over it. A thread holds both channels of each pair.
template <typename Table>
FL_DEVICE void rotate(const Arguments &a, Accumulator<16, 64> &dk, int batch, int first_key) {
    UNROLLED (r, 2)
        UNROLLED (j, 4) {
            Rotation<2, false> rotation(dk.col_of(2 * j), dk.col_of(2 * j + 8));
            rotation.load_angles<Table>(a.w.rope, batch, min(first_key + dk.row_of(r), a.p.mask.k_len - 1),
                                        a.w.rope.adjoint);
            Vec<2> x[2];
            UNROLLED (i, 4) x[i / 2][i % 2] = dk(r, 2 * j + i / 2 * 8 + i % 2);
            rotation.rotate(x);
            UNROLLED (i, 4) dk(r, 2 * j + i / 2 * 8 + i % 2) = x[i / 2][i % 2];
        }
}

// ---- The kernel ----

template <typename T, typename S, bool CAPPED, bool DROPOUT>
FL_DEVICE void backward(const Arguments &a) {
    using Scores = typename S::Scores;
    using KeyGradient = typename S::KeyGradient;
    using ValueGradient = typename S::ValueGradient;
    using QueryGradient = typename S::QueryGradient;
    auto &shared = shared_memory<typename S::Shared>();
    const fl_attention_problem &p = a.p;
    const Workspace &w = a.w;
    const bool ordered = p.deterministic;

    if (threadIdx.x == 0) {
        shared.job_ring.init(2), shared.step_ring.init(2);
        shared.written.init(CONSUMER_WARPS), shared.inspection.init(1);
        if constexpr (S::PAIRED) shared.twins.init();
    }
    if constexpr (S::PAIRED) sync_cluster();
    begin_pipeline();

    if (warpgroup_index() == 2) {
        // ---- Producer ----
        shrink_registers<S::PRODUCER_REGISTERS>();
        if (warp_index() % 4 > 0) return;
        Producer producer(shared.inspection);
        auto tickets = [&] {
            if constexpr (S::PAIRED)
                return TwinTickets(w.jobs_taken, shared.twins);
            else
                return Tickets(w.jobs_taken);
        }();
        const int heads = p.heads / p.kv_heads / w.splits, col = S::first_col();

        for (unsigned jobs = 0, steps = 0;; jobs++) {
            const unsigned ticket = tickets.current();
            if (ticket >= a.schedule.jobs())
                return producer.fill(shared.job_ring, jobs, 0,
                                     [&](int, Barrier &) { shared.job.steps = -1; });
            const Schedule::Job job = a.schedule.job(ticket);
            const int batch = job.head / w.splits / p.kv_heads;
            const Place keys_at = {batch, job.head / w.splits - batch * p.kv_heads, job.tile * S::KEYS};
            if (elect_one())
                S::KeyTile::prefetch(a.k, keys_at, col), S::ValueTile::prefetch(a.v, keys_at, col);

            const Span *spans = w.spans + batch * w.strips;
            const Audience audience = audience_of<S>(p.mask, spans, w.strips, keys_at.row);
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
                    shared.job_ring, jobs, count ? sizeof shared.k + sizeof shared.v : 0,
                    [&](int, Barrier &landed) {
                        shared.job = posted;
                        if (count)
                            shared.k.load(a.k, keys_at, landed, col),
                                shared.v.load(a.v, keys_at, landed, col);
                    },
                    count && __any_sync(ALL_LANES, dirty),
                    [&](int) {
                        const auto unread = [&](int row) { return !(kept >> row / 32 & 1); };
                        shared.k.zero_rows(unread), shared.v.zero_rows(unread);
                    });
            };

            const bool slides = count > 0 && p.mask.window > 0 && audience.count * S::QUERIES > p.mask.window;
            const bool second_round = job.rank >= gridDim.x / S::BLOCKS && a.schedule.single_heads == 0;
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
                        sizeof shared.q[0] + sizeof shared.dout[0] + sizeof shared.notes[0],
                        [&](int stage, Barrier &landed) {
                            shared.steps[stage] = {head, at.row};
                            shared.q[stage].load(a.q, at, landed, col);
                            shared.dout[stage].load(a.dout, at, landed, col);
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
        grow_registers<S::CONSUMER_REGISTERS>();
        const int group = warpgroup_index(), warp_row = warp_index() % 4 * 16;
        const int key_row = Scores::row(group) + warp_row;
        const Baton<2, !S::SHARES_KEYS && !S::CROWDED> baton(group);
        Turn turn;

        for (unsigned jobs = 0, step = 0;; jobs++) {
            shared.job_ring.wait(jobs);
            const int steps = uniform(shared.job.steps);
            if (steps < 0) {
                if constexpr (S::PAIRED) shared.twins.finish(step);
                break;
            }
            const int first_key = uniform(shared.job.tile) * S::KEYS + key_row;
            typename KeyGradient::Part dk{};
            typename ValueGradient::Part dv{};
            int keys[2];
            UNROLLED (r, 2)
                keys[r] = shared.job.kept[key_row / 32] >> (key_row % 32 + dk.row_of(r)) & 1
                              ? first_key + dk.row_of(r)
                              : -1;

            for (const unsigned end = step + steps; step != end; step++) {
                const auto &q = shared.q[step % STAGES];
                const auto &dout = shared.dout[step % STAGES];
                const Notes *notes = shared.notes[step % STAGES] + Scores::col(group) / STRIP;
                auto &crossing = shared.crossing[step % 2];

                typename Scores::Part s, ds;
                Rounded<Scores::WIDTH> weights, slopes;
                const auto start_s = [&] {
                    start_wgmma<T, S::DIM>(s, S::own(shared.k.rows(Scores::row(group))),
                                           S::own(q.rows(Scores::col(group))), false);
                };
                const auto start_dp = [&] {
                    start_wgmma<T, S::V_DIM>(ds, S::own(shared.v.rows(Scores::row(group))),
                                             S::own(dout.rows(Scores::col(group))), false);
                };
                shared.step_ring.wait(step);
                baton.take();
                start_s();
                if constexpr (!S::CROWDED) start_dp();
                baton.pass();

                const bool masked = !all_seen<Scores::WIDTH>(notes, keys, first_key);
                // Narrow heads are bound by the draws, and make them while the GEMMs run. Wider ones gain
                // nothing by that.
                const Step &drawn = shared.steps[step % STAGES];
                unsigned drops = 0;
                if constexpr (DROPOUT && S::DIM == 64) {
                    const int query = drawn.first_query + Scores::col(group);
                    drops = masked ? dropped_bits<Scores::WIDTH, true>(p, notes, keys, first_key, drawn.head,
                                                                       query)
                                   : dropped_bits<Scores::WIDTH, false>(p, notes, keys, first_key, drawn.head,
                                                                        query);
                }
                [[maybe_unused]] const auto is_dropped = [&](int r, int c) -> bool {
                    if (S::DIM == 64) return drops >> (2 * c + r) % 32 & 1;
                    const int query = drawn.first_query + Scores::col(group) + s.col_of(c);
                    return fl_is_dropped(&p.dropout, dropout_word(p, drawn.head, query), keys[r]);
                };
                if constexpr (S::CROWDED) {
                    wait_for_wgmma<0>(s);
                    exponentiate<false>(a, s, notes, keys, masked);
                    weights.template assign<T>(s);
                    crossing[0].store(weights, key_row, 0); // until dS takes its place
                    start_dp();
                    publish_shared_stores();
                    named_wait(1 + group, WARPGROUP);
                    start_wgmma<T, S::QUERIES>(dv, crossing[0].rows(Scores::row(group)), dout.columns(),
                                               true);
                    wait_for_wgmma<1>(ds);
                    crossing[0].load(weights, key_row);
                    differentiate_rounded<T>(weights, ds, notes);
                    slopes.template assign<T>(ds);
                    wait_for_wgmma<0>(dv, slopes);
                    named_wait(1 + group, WARPGROUP);
                } else {
                    // A needless wait would make CUDA 12.4 serialise the GEMMs.
                    if constexpr (S::PAIRED) shared.twins.add_up(s, ds, shared.crossing, step);
                    if constexpr (!S::PAIRED) wait_for_wgmma<1>(s);
                    exponentiate<CAPPED>(a, s, notes, keys, masked);
                    if constexpr (!S::PAIRED) wait_for_wgmma<0>(s, ds);
                    differentiate<CAPPED, DROPOUT>(a, s, ds, notes, is_dropped);
                    weights.template assign<T>(s), slopes.template assign<T>(ds);
                }
                crossing[0].store(slopes, key_row, Scores::col(group));
                if constexpr (S::SHARES_KEYS) crossing[1].store(weights, key_row, Scores::col(group));
                publish_shared_stores();
                __syncwarp();
                if (elect_one()) shared.written.arrive();

                const Step at = shared.steps[step % STAGES];
                typename QueryGradient::Part dq;
                [[maybe_unused]] typename S::LastPanel::Part last_dq;
                const auto start_dq = [&] {
                    shared.written.wait(step);
                    start_wgmma<T, S::KEYS>(dq, S::own(crossing[0].columns(QueryGradient::row(group))),
                                            S::own(shared.k.columns(QueryGradient::col(group))), false);
                };
                if constexpr (S::SHARES_KEYS) {
                    start_dq();
                    start_wgmma<T, S::QUERIES>(dv, S::own(crossing[1].rows()),
                                               S::own(dout.columns(ValueGradient::col(group))), true);
                    start_wgmma<T, S::QUERIES>(dk, S::own(crossing[0].rows()),
                                               S::own(q.columns(KeyGradient::col(group))), true);
                    wait_for_wgmma<2>(dq);
                } else if constexpr (S::CROWDED) {
                    start_wgmma<T, S::QUERIES>(dk, slopes, q.columns(), true);
                    shared.written.wait(step);
                    start_wgmma<T, S::KEYS>(last_dq, crossing[0].columns(),
                                            shared.k.columns(LAST_PANEL + S::LastPanel::col(group)), false);
                    wait_for_wgmma<1>(dk, slopes);
                    shared.step_ring.release(step);
                    wait_for_wgmma<0>(last_dq);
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
                          dq_col = S::first_col() + QueryGradient::col(group);
                if constexpr (S::STAGES_DQ) {
                    if (ordered)
                        wait_for_additions_to_land();
                    else if (!S::CROWDED)
                        wait_for_additions_to_read();
                }
                const bool adds = !ordered || turn.take<S::WIDTH, S::KEYS>(w, shared.job.batch, at.head,
                                                                           dq_row, dq_col, shared.job.tile);
                if constexpr (S::CROWDED) {
                    if (adds)
                        w.dq.add<S::WIDTH>(last_dq, at.head, dq_row, LAST_PANEL + S::LastPanel::col(group));
                    start_dq(); // in the same registers
                    wait_for_wgmma<0>(dq);
                    wait_for_additions_to_read();
                }
                if (adds) {
                    if constexpr (S::STAGES_DQ)
                        add_through(shared.dq[4 * group + warp_row / 16], dq,
                                    w.dq.piece_at<S::WIDTH>(at.head, dq_row, dq_col));
                    else
                        w.dq.add<S::WIDTH>(dq, at.head, dq_row, dq_col);
                }
                if constexpr (S::SHARES_KEYS) {
                    wait_for_wgmma<0>(dv, dk);
                    shared.step_ring.release(step);
                }
                if constexpr (S::PAIRED) shared.twins.vacate();
            }

            const int batch = shared.job.batch, kv_head = shared.job.kv_head,
                      col = S::first_col() + KeyGradient::col(group);
            shared.job_ring.release(jobs);
            if (ordered) wait_for_additions_to_land(), turn.pass(w);
            dk.scale(p.scale);
            if (DROPOUT) dv.scale(p.dropout.gain);
            if (w.splits > 1) {
                w.dk.add<S::WIDTH>(dk, batch * p.kv_heads + kv_head, first_key, col);
                w.dv.add<S::WIDTH>(dv, batch * p.kv_heads + kv_head, first_key, col);
            } else {
                w.inspect(dk);
                with_store<FL_E5M2>(p.cast, [&](auto &&store) {
                    store_rows<T>(dv, fl_head_rows(p.dv, batch, kv_head), first_key, col, p.mask.k_len,
                                  p.v_dim, store);
                });
                if constexpr (S::DIM == 64)
                    if (w.jobs_rotate)
                        w.rope.cos.dtype == FL_FLOAT32 ? rotate<float>(a, dk, batch, first_key)
                                                       : rotate<T>(a, dk, batch, first_key);
                with_store<FL_E5M2>(p.qk_cast, [&](auto &&store) {
                    store_rows<T>(dk, fl_head_rows(p.dk, batch, kv_head), first_key, col, p.mask.k_len, p.dim,
                                  store);
                });
            }
        }
        wait_for_additions_to_land();
    }
}

template <typename T, typename S, bool CAPPED, bool DROPOUT>
__global__ void __launch_bounds__(THREADS, 1) attention_backward_kernel(const __grid_constant__ Arguments a) {
    backward<T, S, CAPPED, DROPOUT>(a);
}

template <typename T, typename S, bool CAPPED, bool DROPOUT>
__global__ void __cluster_dims__(2) __launch_bounds__(THREADS, 1)
    paired_attention_backward_kernel(const __grid_constant__ Arguments a) {
    backward<T, S, CAPPED, DROPOUT>(a);
}

template <typename T, int WIDTH, bool CAPPED, bool DROPOUT, typename S = ShapeFor<WIDTH, !CAPPED && !DROPOUT>>
fl_status run(const fl_call *call, const fl_attention_problem &p) {
    const Gpu gpu = gpu_of(call);
    const int places = gpu.sm_count / S::BLOCKS;
    Workspace w;
    FL_TRY(begin_backward(call, p, {S::WIDTH, S::QUERIES, S::KEYS, places, S::DIM == 64}, &w));
    Arguments a = {
        .q = {},
        .k = {},
        .v = {},
        .dout = {},
        .p = p,
        .w = w,
        .schedule =
            schedule_for(p, p.batch * p.kv_heads * w.splits, (int)fl_ceil_div(p.mask.k_len, S::KEYS), places),
        .scale = ScoreScale(p),
    };
    FL_TRY(S::QueryTile::map(call, p.q, query_extent(p), &a.q));
    FL_TRY(S::OutTile::map(call, p.dout, out_extent(p), &a.dout));
    FL_TRY(S::KeyTile::map(call, p.k, key_extent(p), &a.k));
    FL_TRY(S::ValueTile::map(call, p.v, value_extent(p), &a.v));

    const Grid grid =
        persistent_grid<typename S::Shared>(gpu, S::BLOCKS * fl_min(a.schedule.jobs(), places), THREADS);
    if constexpr (S::PAIRED)
        FL_TRY(launch(call, paired_attention_backward_kernel<T, S, CAPPED, DROPOUT>, grid, a));
    else
        FL_TRY(launch(call, attention_backward_kernel<T, S, CAPPED, DROPOUT>, grid, a));
    return end_backward(call, p, w);
}

} // namespace

fl_status attention_backward(const fl_call *call, const fl_attention_problem &p) {
    return with_type_and_any_width(p.q.dtype, tile_width(p), [&](auto type, auto dim) {
        using T = decltype(type);
        constexpr int DIM = dim.value;
        if (p.softcap > 0)
            return p.dropout.seed ? run<T, DIM, true, true>(call, p) : run<T, DIM, true, false>(call, p);
        if (p.dropout.seed) return run<T, DIM, false, true>(call, p);
        if (DIM == 64 && !p.mask.causal && p.mask.window > 0 && p.mask.window <= SHORT_WINDOW)
            return run<T, 64, false, false, ShapeForShortWindows>(call, p);
        return run<T, DIM, false, false>(call, p);
    });
}

} // namespace fl::sm90
