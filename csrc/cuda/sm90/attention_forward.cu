// Flash attention on Hopper, forward. A job is a tile of one head's queries, 64 to each consuming warpgroup;
// one more warp claims the jobs and loads their tiles. A job walks the keys that any of its queries sees,
// from the last down, so that the causal edge costs the fewest tiles. The warpgroups take turns to multiply,
//
//     S(t) = Q K(t)^T;   O += P(t-1) V(t-1)
//
// and each makes P(t) = exp2(S(t) - reference) during the others' turns. A block's jobs form one unbroken
// stream of tiles: the first S of a job runs beside the last GEMM of the one before. An idle job at either
// end, which lies outside the tensors, spares the loop any special case.
//
// Registers hold 256 channels of O, so wider values are cut into slices. Each is a job, which makes S anew.
#include "cuda/attention/attention_plain.cuh"
#include "cuda/attention/attention_softmax.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fl::sm90 {
namespace {

// ---- The mask pre-pass: the mask, evaluated once for all heads ----

constexpr int PREPASS_WARPS = 8, PREPASS_QUERIES = 32 * PREPASS_WARPS;

struct Entry { // of the batch
    Padding padding;
    bool valid;
};

struct MaskPrepass {
    // Jobs are aligned with the last query, so that the partial one is the shortest under a causal mask.
    int rows;          // q_len, rounded up to whole jobs
    fl_interval *keys; // [batch, rows]: rows - q_len empty intervals, then one for each query
    Entry *entries;
    unsigned *jobs_taken;
};

__global__ void __launch_bounds__(PREPASS_QUERIES)
    mask_prepass_kernel(const __grid_constant__ fl_mask mask, const MaskPrepass prepass, Fault *fault) {
    const int blocks = (int)fl_ceil_div(prepass.rows, PREPASS_QUERIES), batch = blockIdx.x / blocks;
    const int row = blockIdx.x % blocks * PREPASS_QUERIES + threadIdx.x,
              query = row - prepass.rows + mask.q_len;
    follow_previous_kernel();
    const Padding padding = padding_of<PREPASS_WARPS>(mask, batch);
    if (row < prepass.rows)
        prepass.keys[(int64_t)batch * prepass.rows + row] =
            query >= 0 ? fl_visible_keys(&mask, batch, query, padding.unpadded) : fl_interval{};
    if (row >= PREPASS_QUERIES) return;
    const bool valid = boundaries_are_valid<PREPASS_WARPS>(mask, fault);
    if (row == 0) prepass.entries[batch] = {padding, valid}, *prepass.jobs_taken = 0;
}

// ---- The kernel ----

struct Job {
    int batch, head, first_query;
    fl_interval keys;
    bool holes, valid, last;
    uint8_t slice;
};

template <int DIM_, int GROUPS_, int KEYS_, int Q_STAGES_, int STAGES_>
struct Shape {
    static constexpr int DIM = DIM_, GROUPS = GROUPS_, KEYS = KEYS_, Q_STAGES = Q_STAGES_, STAGES = STAGES_;
    static constexpr int SLICES = slices_of(DIM), V_DIM = value_width(DIM) / SLICES;
    static constexpr int QUERIES = 64 * GROUPS, WORDS = (KEYS + 31) / 32, THREADS = WARPGROUP * (1 + GROUPS);
    static constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 40 : 32,
                         CONSUMER_REGISTERS = GROUPS == 2 ? 232 : 160;
    // A job's description is read until its output is stored, at most Q_STAGES + 2 jobs behind the producer.
    static constexpr int JOB_SLOTS = 8;
    using QueryTile = Tile<64, DIM>;
    using KeyTile = Tile<KEYS, DIM>;
    using ValueTile = Tile<KEYS, V_DIM>;

    static_assert(KEYS % 16 == 0 && KEYS <= 256 && V_DIM <= 256,
                  "S and O are each one wgmma wide, and P whole steps deep");
    static_assert(JOB_SLOTS > Q_STAGES + 2, "the producer must not overwrite a job that is still read");
    static_assert(registers_fit(1 + GROUPS, PRODUCER_REGISTERS + GROUPS * CONSUMER_REGISTERS));

    struct Shared {
        QueryTile q[GROUPS][Q_STAGES];
        KeyTile k[STAGES];
        ValueTile v[STAGES];
        fl_interval keys[GROUPS][Q_STAGES][64];    // of each query
        Ring<Q_STAGES, BY_THREADS> q_ring[GROUPS]; // also announces the job
        Ring<STAGES, BY_WARPS> k_ring, v_ring;     // item t is K(t), and V(t-1)
        Barrier inspection;                        // the Producer's
        Job jobs[JOB_SLOTS];
        int last_spoiled[4 * GROUPS]; // each consuming warp's, in Arguments::spoiled; or -1
    };

    static FL_DEVICE int first_col(int slice) { return SLICES > 1 ? slice * V_DIM : 0; }
};

// The fastest of those tried on an H100. Narrow heads are bound by the softmax, which a third warpgroup
// hides: it gains 21% at 4096 causal keys, and loses 6% at 512.
template <int DIM>
struct ShapeFor;
template <>
struct ShapeFor<64> : Shape<64, 3, 128, 2, 4> {};
template <>
struct ShapeFor<128> : Shape<128, 2, 128, 2, 2> {};
template <>
struct ShapeFor<192> : Shape<192, 2, 128, 1, 2> {};
template <>
struct ShapeFor<256> : Shape<256, 2, 80, 1, 2> {};
template <>
struct ShapeFor<512> : Shape<512, 2, 32, 1, 2> {};

// For narrow heads whose queries each see at most this many keys. A smaller job's queries share more of them.
constexpr int FEW_KEYS = 512;
using ShapeForFewKeys = Shape<64, 2, 128, 2, 4>;

// A warp's 16 rows of a job, which came out non-finite. The warp lists them, and mends them after its last
// job.
struct Spoiled {
    int batch, head, first_query, slice;
    int previous; // in the list, or -1
};

struct Arguments {
    TensorMap q, k, v;
    fl_attention_problem p;
    MaskPrepass prepass;
    Spoiled *spoiled; // [batch, heads, prepass.rows / 16, slices]
    Schedule schedule;
    ScoreScale scale;
};

// An idle job, which lies past the last query, reads the first intervals. Its results are never stored.
FL_DEVICE const fl_interval *keys_of(const Arguments &a, int batch, int first_query) {
    const int from_end = a.p.mask.q_len - first_query;
    return a.prepass.keys + (int64_t)batch * a.prepass.rows + (from_end > 0 ? a.prepass.rows - from_end : 0);
}

FL_DEVICE Job idle_job(const Arguments &a) { return {0, 0, a.p.mask.q_len, {}, false, true, true, 0}; }

template <typename S>
FL_DEVICE Job describe_job(const Arguments &a, unsigned ticket) {
    if (ticket >= a.schedule.jobs()) return idle_job(a);
    const Schedule::Job job = a.schedule.job(ticket);
    const int flat_head = job.head / S::SLICES;
    const int batch = flat_head / a.p.heads, first_query = a.p.mask.q_len - (job.tile + 1) * S::QUERIES;
    fl_interval keys = nothing();
    UNROLLED (i, S::QUERIES / 32)
        keys = hull(keys, or_nothing(keys_of(a, batch, first_query)[32 * i + lane_index()]));
    const Entry &entry = a.prepass.entries[batch];
    keys = warp_hull(keys);
    return {batch,
            flat_head - batch * a.p.heads,
            first_query,
            is_empty(keys) || !entry.valid ? fl_interval{} : keys,
            entry.padding.holes,
            entry.valid || hides_bad_boundaries(a.p),
            false,
            (uint8_t)(job.head % S::SLICES)};
}

// One lane calls it.
template <typename S>
FL_DEVICE void list_spoiled(const Arguments &a, const Job &job, int first_query, int &last) {
    if (job.last) return;
    const int row = first_query + a.prepass.rows - a.p.mask.q_len;
    const int index =
        ((job.batch * a.p.heads + job.head) * (a.prepass.rows / 16) + row / 16) * S::SLICES + job.slice;
    a.spoiled[index] = {job.batch, job.head, first_query, job.slice, last};
    last = index;
}

// A branch that is never taken still costs heads of 64: about 5% round dropout, and up to 3% round the cast.
template <typename T, typename S, bool CAPPED, bool DROPOUT, bool MAY_CAST = true>
__global__ void __launch_bounds__(S::THREADS, 1)
    attention_forward_kernel(const __grid_constant__ Arguments a) {
    auto &shared = shared_memory<typename S::Shared>();
    const fl_attention_problem &p = a.p;

    if (threadIdx.x == 0) {
        UNROLLED (group, S::GROUPS) shared.q_ring[group].init(1);
        shared.k_ring.init(S::GROUPS), shared.v_ring.init(S::GROUPS);
        shared.inspection.init(1);
        UNROLLED (warp, 4 * S::GROUPS) shared.last_spoiled[warp] = -1;
        shared.jobs[S::JOB_SLOTS - 1] = idle_job(a);
    }
    begin_pipeline();

    if (warpgroup_index() == S::GROUPS) {
        // ---- Producer ----
        shrink_registers<S::PRODUCER_REGISTERS>();
        if (warp_index() % 4 > 0) return;
        Producer producer(shared.inspection);
        Tickets tickets(a.prepass.jobs_taken);
        Place v_at = {0, 0, -S::KEYS};
        int v_col = 0;
        bool v_dirty = false;

        for (unsigned jobs = 0, tile = 0;; jobs++) {
            const Job job = describe_job<S>(a, tickets.current());
            const int kv_head = job.head / (p.heads / p.kv_heads);
            const int first_kept = p.mask.key_mask ? a.prepass.entries[job.batch].padding.unpadded.first : 0;
            if (elect_one()) shared.jobs[jobs % S::JOB_SLOTS] = job;

            const auto q_at = [&](int group) {
                return Place{job.batch, job.head, job.first_query + 64 * group};
            };
            const auto load_queries = [&] {
                UNROLLED (group, S::GROUPS)
                    producer.fill(shared.q_ring[group], jobs,
                                  sizeof(typename S::QueryTile) + sizeof(fl_interval[64]),
                                  [&](int stage, Barrier &landed) {
                                      shared.q[group][stage].load(a.q, q_at(group), landed);
                                      load_bytes(shared.keys[group][stage],
                                                 keys_of(a, job.batch, job.first_query) + 64 * group,
                                                 sizeof(fl_interval[64]), landed);
                                  });
            };
            // A lone buffer for Q is still in use, and waiting for it would hold up the last V.
            if (S::Q_STAGES > 1)
                load_queries();
            else if (elect_one())
                UNROLLED (group, S::GROUPS) S::QueryTile::prefetch(a.q, q_at(group));

            int key = job.keys.end;
            do {
                key -= S::KEYS;
                if (key <= job.keys.first) tickets.claim();
                const Place at = {job.batch, kv_head, key};
                producer.fill(shared.k_ring, tile, sizeof(typename S::KeyTile),
                              [&](int stage, Barrier &landed) { shared.k[stage].load(a.k, at, landed); });
                producer.fill(
                    shared.v_ring, tile, sizeof(typename S::ValueTile),
                    [&](int stage, Barrier &landed) { shared.v[stage].load(a.v, v_at, landed, v_col); },
                    v_dirty,
                    [&](int stage) {
                        shared.v[stage].zero_rows(
                            [&](int row) { return is_hidden(p.mask, v_at.batch, v_at.row + row); });
                    });
                if (S::Q_STAGES == 1 && key + S::KEYS == job.keys.end) load_queries();
                bool hides = false;
                if (job.holes || max(key, 0) < first_kept)
                    UNROLLED (word, S::WORDS)
                        hides |= is_hidden(p.mask, job.batch, key + 32 * word + lane_index());
                v_at = at, v_col = S::first_col(job.slice), v_dirty = __any_sync(ALL_LANES, hides);
                tile++;
            } while (key > job.keys.first);
            if (job.last) return;
        }
    } else {
        // ---- Consumers ----
        grow_registers<S::CONSUMER_REGISTERS>();
        const int group = warpgroup_index(), warp_row = 16 * warp_index();
        const Baton<S::GROUPS> baton(group);
        Accumulator<16, S::V_DIM> o{}; // left undefined, it makes CUDA 12.8 serialise the GEMMs
        Rounded<S::KEYS> weights = {};
        Softmax<16> softmax(true);
        fl_interval own[2];
        unsigned job = ~0u;
        int key = 0, first_key = 0;
        bool adds = false, holes = false;

        for (unsigned tile = 0;; tile++) {
            const bool starts = key <= first_key;
            if (starts) shared.q_ring[group].wait(++job);
            const Job &now = shared.jobs[job % S::JOB_SLOTS], &before = shared.jobs[(job - 1) % S::JOB_SLOTS];

            Accumulator<16, S::KEYS> s;
            shared.k_ring.wait(tile);
            baton.take();
            start_wgmma<T, S::DIM>(s, shared.q[group][job % S::Q_STAGES].rows(),
                                   shared.k[tile % S::STAGES].rows(), false);
            shared.v_ring.wait(tile);
            start_wgmma<T, S::KEYS>(o, weights, shared.v[tile % S::STAGES].columns(), adds);
            baton.pass();
            adds = !starts;

            if (starts) {
                key = uniform(now.keys.end), first_key = uniform(now.keys.first), holes = uniform(now.holes);
                UNROLLED (r, 2) own[r] = shared.keys[group][job % S::Q_STAGES][warp_row % 64 + s.row_of(r)];
            }
            key -= S::KEYS;
            const bool all_seen =
                __all_sync(ALL_LANES, covers(own[0], key, S::KEYS) & covers(own[1], key, S::KEYS));

            wait_for_wgmma<1>(s);
            shared.k_ring.release(tile);
            if (key <= first_key) shared.q_ring[group].release(job);
            if (CAPPED)
                UNROLLED (r, s.OWN_ROWS)
                    UNROLLED (c, s.OWN_COLS) s(r, c) = a.scale.cap(s(r, c));
            if (holes) {
                bool hidden[S::WORDS];
                UNROLLED (word, S::WORDS)
                    hidden[word] = is_hidden(p.mask, now.batch, key + 32 * word + lane_index());
                UNROLLED (word, S::WORDS)
                    if (const unsigned bits = __ballot_sync(ALL_LANES, hidden[word]))
                        UNROLLED (r, 2) s.hide(r, word, ~bits);
            }
            if (!all_seen)
                UNROLLED (word, S::WORDS)
                    UNROLLED (r, 2) s.hide(r, word, bits_of(own[r], key + 32 * word));

            wait_for_wgmma<0>(o, weights);
            shared.v_ring.release(tile);
            if (starts) {
                const int row = before.first_query + warp_row;
                if (has_documents(p.mask) && __any_sync(ALL_LANES, is_spoiled(o)) && lane_index() == 0)
                    list_spoiled<S>(a, before, row, shared.last_spoiled[warp_row / 16]);
                UNROLLED (r, 2)
                    o.scale_row(r, softmax.finish(p, r, before.batch, before.head, row + o.row_of(r)));
                with_store<FL_E4M3>(MAY_CAST ? p.cast : fl_fused_cast{}, [&](auto &&store) {
                    store_rows<T>(o, fl_head_rows(p.out, before.batch, before.head), row,
                                  S::first_col(before.slice), p.mask.q_len, p.v_dim, store);
                });
                if (uniform(now.last)) break;
                softmax = Softmax<16>(now.valid);
            }
            softmax.step_hopefully(s, o, a.scale.to_log2, starts,
                                   [&](const auto &x) { weights.template assign<T>(x); });
            if (DROPOUT)
                for_each_dropped(p, s, now.batch * p.heads + now.head, now.first_query + warp_row, key,
                                 warp_hull(hull(or_nothing(own[0]), or_nothing(own[1]))),
                                 [&](int r, int c) { weights.zero(r, c); });
        }

        __syncwarp();
        for (int index = shared.last_spoiled[warp_row / 16]; index >= 0;) {
            const Spoiled rows = a.spoiled[index];
            const int col = S::first_col(rows.slice);
            Plain<T, S::DIM>{p, a.scale, rows.batch}.mend_output(rows.head, rows.first_query, 16,
                                                                 {col, min(col + S::V_DIM, p.v_dim)});
            index = rows.previous;
        }
    }
}

template <typename T, typename S>
auto kernel_for(const fl_attention_problem &p) {
    if (p.softcap > 0)
        return p.dropout.seed ? attention_forward_kernel<T, S, true, true>
                              : attention_forward_kernel<T, S, true, false>;
    if (p.dropout.seed) return attention_forward_kernel<T, S, false, true>;
    return p.cast.codes ? attention_forward_kernel<T, S, false, false>
                        : attention_forward_kernel<T, S, false, false, false>;
}

template <typename T, typename S>
fl_status run(const fl_call *call, const fl_attention_problem &p) {
    const Gpu gpu = gpu_of(call);
    const int tiles = (int)fl_ceil_div(p.mask.q_len, S::QUERIES), rows = tiles * S::QUERIES;
    const int heads = p.batch * p.heads * S::SLICES;
    const size_t bytes[] = {(size_t)p.batch * rows * sizeof(fl_interval), p.batch * sizeof(Entry),
                            sizeof(unsigned), (size_t)heads * (rows / 16) * sizeof(Spoiled)};
    void *pieces[4];
    FL_TRY(fl_reserve(call, 4, bytes, pieces));
    Arguments a = {
        .q = {},
        .k = {},
        .v = {},
        .p = p,
        .prepass = {rows, (fl_interval *)pieces[0], (Entry *)pieces[1], (unsigned *)pieces[2]},
        .spoiled = (Spoiled *)pieces[3],
        .schedule = Schedule::in_sections(heads, tiles, 4 * gpu.sm_count, p.heads / p.kv_heads * S::SLICES),
        .scale = ScoreScale(p),
    };
    FL_TRY(S::QueryTile::map(call, p.q, query_extent(p), &a.q));
    FL_TRY(S::KeyTile::map(call, p.k, key_extent(p), &a.k));
    FL_TRY(S::ValueTile::map(call, p.v, value_extent(p), &a.v));

    const Grid prepass_grid = {p.batch * fl_ceil_div(rows, PREPASS_QUERIES), dim3(PREPASS_QUERIES), 0, EARLY};
    FL_TRY(launch(call, mask_prepass_kernel, prepass_grid, p.mask, a.prepass, gpu.fault));
    return launch(call, kernel_for<T, S>(p),
                  persistent_grid<typename S::Shared>(gpu, a.schedule.jobs(), S::THREADS), a);
}

} // namespace

fl_status attention_forward(const fl_call *call, const fl_attention_problem &p) {
    return with_type_and_any_width(p.q.dtype, tile_width(p), [&](auto type, auto dim) {
        using T = decltype(type);
        if (dim.value == 64 && likely_keys(p.mask) <= FEW_KEYS) return run<T, ShapeForFewKeys>(call, p);
        return run<T, ShapeFor<dim.value>>(call, p);
    });
}

} // namespace fl::sm90
