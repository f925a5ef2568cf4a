// How a step's attention over pages is cut into runs: a few pages, and the queries that see them.
//
// A row's keys are two stretches, its prompt's and its own. Where a stretch is cut depends on nothing but its
// length, so a row's sums are the same whichever rows run beside it.
#pragma once

#include "cuda/decode/attention_decode.cuh"

namespace fl::decode::paged {

constexpr int RUN_QUERIES = 64; // at most
// A run ends in a Part for each query, which is written and read again. Shorter runs would spend more on
// that, and on filling their pipeline; longer ones would leave SMs idle when few rows are left.
constexpr int MIN_RUN_PAGES = 4, MAX_RUNS = 32; // of a stretch

enum Kind { PROMPT, OWN, KINDS };

__host__ FL_DEVICE int group_heads_of(const fl_paged_attention_problem &p) {
    return p.step.attention.heads / p.step.attention.kv_heads;
}

// Of any stretch, whatever the lengths hold. The new key may lie one page beyond what they are clamped to.
__host__ FL_DEVICE int most_runs(const fl_paged_attention_problem &p) {
    return (int)fl_min(p.pool.cols / MIN_RUN_PAGES + 1, MAX_RUNS);
}

// Keys count from the start of its first page, which is in the table's column `col`.
struct Stretch {
    int col, run_keys;
    fl_interval seen; // empty if the row is not running

    FL_DEVICE Stretch(const fl_paged_attention_problem &p, int row, Kind kind) {
        const fl_paged_keys keys = fl_keys_of_row(&p, row);
        const int start = kind == OWN ? keys.shared : 0,
                  length = kind == OWN ? keys.end - start : keys.shared;
        col = kind == OWN ? keys.own_col : 0;
        run_keys = max(MIN_RUN_PAGES, (length - 1) / (MAX_RUNS * FL_PAGE_TOKENS) + 1) * FL_PAGE_TOKENS;
        seen = {max(keys.first - start, 0), length};
    }

    // Those of which the row sees anything.
    FL_DEVICE fl_interval runs() const {
        return is_empty(seen) ? fl_interval{}
                              : fl_interval{seen.first / run_keys, (seen.end - 1) / run_keys + 1};
    }
};

// The same for every KV head. Its queries are ordered by row, then head, and count from `first_row`, whose
// table names the pages.
struct alignas(16) Run {
    Kind kind;
    int first_row;
    fl_interval queries;
    int col, index;   // the stretch's, and which of its runs this is
    fl_interval keys; // never empty
};

// A reader is up to RUN_QUERIES queries with a stretch in common: of a group for its prompt, or of one row.
struct Readers {
    int of_group, of_row, of_prompts, count;

    __host__ FL_DEVICE explicit Readers(const fl_paged_attention_problem &p)
        : of_group((p.rows.largest_group * group_heads_of(p) - 1) / RUN_QUERIES + 1),
          of_row((group_heads_of(p) - 1) / RUN_QUERIES + 1), of_prompts(p.rows.group_count * of_group),
          count(of_prompts + p.step.attention.batch * of_row) {}

    // Sets what all of the reader's runs have in common. It may have no queries.
    FL_DEVICE Run begin_run(const fl_paged_attention_problem &p, int reader) const {
        const Kind kind = reader < of_prompts ? PROMPT : OWN;
        const int index = kind == OWN ? reader - of_prompts : reader, each = kind == OWN ? of_row : of_group;
        const int owner = index / each, first = index % each * RUN_QUERIES;
        const fl_interval rows = kind == OWN ? fl_interval{owner, owner + 1} : fl_rows_of_group(&p, owner);
        Run run = {};
        run.kind = kind, run.first_row = rows.first;
        run.queries = {first, min(first + RUN_QUERIES, (rows.end - rows.first) * group_heads_of(p))};
        return run;
    }
};

// The runs that there are in this step, in an order on which no result depends.
struct Plan {
    struct Counts {
        int runs;
        unsigned claimed; // by the walk's blocks
    } *counts;
    Run *runs;

    static int64_t capacity(const fl_paged_attention_problem &p) {
        return (int64_t)Readers(p).count * most_runs(p);
    }

    // One whole block calls it.
    FL_DEVICE void make(const fl_paged_attention_problem &p) const {
        __shared__ int listed;
        if (threadIdx.x == 0) listed = 0;
        __syncthreads();
        const Readers readers(p);
        for (int reader = threadIdx.x; reader < readers.count; reader += blockDim.x)
            list(p, readers.begin_run(p, reader), listed);
        __syncthreads();
        if (threadIdx.x == 0) *counts = {listed, 0};
    }

    // Lists the runs of which any of a reader's rows sees anything.
    FL_DEVICE void list(const fl_paged_attention_problem &p, Run run, int &listed) const {
        if (is_empty(run.queries)) return;
        const int heads = group_heads_of(p);
        Stretch stretch(p, run.first_row, run.kind);
        int first_seen = INT_MAX;
        for (int row = run.queries.first / heads; row * heads < run.queries.end; row++)
            first_seen = min(first_seen, Stretch(p, run.first_row + row, run.kind).seen.first);
        stretch.seen.first = first_seen;

        const fl_interval wanted = stretch.runs();
        Run *to = runs + atomicAdd(&listed, wanted.end - wanted.first);
        run.col = stretch.col;
#pragma unroll 1
        for (run.index = wanted.first; run.index < wanted.end; run.index++) {
            const int first = run.index * stretch.run_keys;
            run.keys = {max(first, stretch.seen.first), min(first + stretch.run_keys, stretch.seen.end)};
            *to++ = run;
        }
    }
};

} // namespace fl::decode::paged
