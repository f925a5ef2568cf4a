// Chooses the delta rule's kernels, and lays out their workspace.
#include "cuda/delta/passes.cuh"

namespace fl::delta {
namespace {

constexpr int FEWEST_CUT_CHUNKS = 16; // or the second launch would cost more than the cut saves

bool suits_tensor_cores(const fl_delta_problem &p) {
    static_assert(FL_CHUNKED_DIM_MULTIPLE == WIDE, "a head is whole packs");
    bool suits = fl_suits_chunks(p.q.dtype, p.key_dim, p.value_dim) &&
                 (int64_t)p.key_heads * p.group * p.value_dim < MAX_STRIDE;
    for (const fl_heads &x : {p.q, p.k, p.v, p.out, p.dout, p.dq, p.dk, p.dv})
        suits &= is_aligned(x) && llabs(x.seq_stride) < MAX_STRIDE && llabs(x.head_stride) < MAX_STRIDE;
    return suits;
}

// Enough to give each SM a slice. But a block joins the summaries before its own one by one, which takes
// about as long as so many chunks.
int piece_count(const fl_call *call, const Job &job, int directions) {
    const fl_sequences &s = job.p.sequences;
    const int64_t chains = fl_max(1, (int64_t)s.count * directions * job.heads * job.slices);
    const int chunks = chunks_in(s.seq), most = chunks < FEWEST_CUT_CHUNKS ? 1 : (int)sqrtf((float)chunks);
    return (int)fl_max(1, fl_min(gpu_of(call).sm_count / chains, most));
}

// What `prepare` makes of a chunk of one value head.
constexpr size_t PREPARED_BYTES =
    3 * CHUNK * CHUNK * sizeof(uint16_t) + sizeof(ChainGates) + sizeof(GradientGates);
static_assert(PREPARED_BYTES <= CHUNK * FL_DELTA_SAVED_BYTES, "whole chunks must fit what is saved");

size_t record_count(const Job &job) { return slot_count(job.p.sequences) * job.heads; }

// Not if the sequences are short. Then the backward pass prepares again.
bool saves_prepared(const Job &job) {
    return job.p.saved && record_count(job) * PREPARED_BYTES <= job.p.saved_bytes;
}

void place_prepared(Job &job, char *next, bool with_gradient_gates) {
    const size_t records = record_count(job);
    const auto take = [&](auto *&place, size_t elements) {
        memcpy(&place, &next, sizeof next), next += elements * sizeof *place;
    };
    take(job.scores, records * CHUNK * CHUNK);
    for (auto &solver : job.solvers) take(solver, records * CHUNK * CHUNK);
    take(job.chain_gates, records);
    if (with_gradient_gates) take(job.gradient_gates, records);
}

fl_status reserve(const fl_call *call, Job &job, bool backward) {
    const fl_delta_problem &p = job.p;
    const fl_sequences &s = p.sequences;
    const size_t records = record_count(job), backward_records = backward ? records : 0;
    const size_t summaries = (size_t)(1 + backward) * s.count * (job.pieces - 1) * job.heads;
    const size_t state = job.slices * SLICE * KEYS, token = (size_t)job.heads * p.value_dim;
    const bool saves = saves_prepared(job);
    char *prepared;
    uint16_t *written;

    constexpr int MOST = 9;
    size_t bytes[MOST];
    void *pieces[MOST], **places[MOST];
    int count = 0;
    const auto ask = [&](auto *&place, size_t elements) {
        places[count] = (void **)&place, bytes[count++] = elements * sizeof *place;
    };
    ask(prepared, saves ? 0 : records * PREPARED_BYTES);
    ask(job.offsets, summaries * state), ask(job.transitions, summaries * 2 * KEYS * KEYS);
    ask(job.gate_terms, backward_records);
    ask(written, backward ? token * s.batch * s.seq : 0);
    for (int i = 0; i < 2; i++)
        ask(job.states[i], backward_records * state), ask(job.gate_sums[i], backward_records);
    FL_TRY(fl_reserve(call, count, bytes, pieces));
    for (int i = 0; i < count; i++) memcpy(places[i], &pieces[i], sizeof(void *));
    place_prepared(job, saves ? (char *)p.saved : prepared, saves || backward);
    job.written = fl_heads_from({written, (int64_t)token, p.v.dtype}, 0, s.seq, p.value_dim);
    return FL_OK;
}

fl_status run_after_preparing(const fl_call *call, const Job &job, bool backward) {
#ifdef FL_HOPPER
    if (prefers_hopper(call, true)) return run_on_hopper(call, job, backward);
#endif
    return run_on<PortableEngine>(call, job, backward);
}

fl_status run_chunks(const fl_call *call, const fl_delta_problem &p, bool backward) {
    Job job = {};
    job.p = p, job.heads = p.key_heads * p.group, job.slices = (int)fl_ceil_div(p.value_dim, SLICE);
    job.pieces = piece_count(call, job, 1 + backward);
    FL_TRY(reserve(call, job, backward));
    if (!backward || !saves_prepared(job)) FL_TRY(prepare(call, job));
    FL_TRY(run_after_preparing(call, job, backward));
    return backward ? finish_gates(call, job) : FL_OK;
}

Results results_of(const fl_delta_problem &p, bool backward) {
    const fl_sequences &s = p.sequences;
    const int heads = p.key_heads * p.group;
    const Extent keys = {s.batch, s.seq, p.key_heads, p.key_dim},
                 values = {s.batch, s.seq, heads, p.value_dim}, gates = {s.batch, s.seq, heads, 1};
    const Result state =
        matrix_result(backward ? p.dinitial : p.final, (int64_t)s.count * heads * p.key_dim, p.value_dim);
    return {{{backward ? p.dv : p.out, values},
             state,
             {p.dq, keys},
             {p.dk, keys},
             {p.dg, gates},
             {p.dbeta, gates},
             matrix_result(p.da_log, 1, heads),
             matrix_result(p.ddt_bias, 1, heads)}};
}

fl_status run(const fl_call *call, const fl_delta_problem &p, bool backward) {
    FL_TRY((suits_tensor_cores(p) ? run_chunks : run_recurrence)(call, p, backward));
    return check_boundaries(call, p.sequences, results_of(p, backward));
}

} // namespace
} // namespace fl::delta

fl_status fl::delta_forward(const fl_call *call, const fl_delta_problem *p) {
    return delta::run(call, *p, false);
}
fl_status fl::delta_backward(const fl_call *call, const fl_delta_problem *p) {
    return delta::run(call, *p, true);
}
