/* A paged KV cache as kernels see it. fusedlm/generation.h has its meaning.
 *
 * Tables and lengths are on the device, where no host can check them. Whatever they hold, the functions here
 * give no address outside a pool. */
#ifndef FUSEDLM_PAGED_H
#define FUSEDLM_PAGED_H

#include "ops/mask.h"

typedef struct {
    int chunks;
    char *bases[FL_MAX_CHUNKS];
    int32_t ends[FL_MAX_CHUNKS]; /* the number of the page after each chunk's last */
    int64_t page_bytes;
    const int32_t *table; /* [rows, cols] */
    int cols;
} fl_pool;

typedef struct {
    const int32_t *shared_lengths, *own_lengths, *groups;
    int group_count, largest_group;
    const int64_t *statuses; /* the sampler's */
} fl_paged_rows;

/* As `step` says, but for the KV cache: its attention.k and attention.v are unused, and of its mask only the
 * window counts. A row that is not running reads and appends nothing, and its output is zero. */
typedef struct {
    fl_cached_attention_problem step;
    fl_paged_rows rows;
    fl_pool pool;
    int64_t offset_bytes; /* of this layer's part of each page, a multiple of 16 */
} fl_paged_attention_problem;

FL_INLINE int fl_clamp(int64_t x, int64_t low, int64_t high) { return (int)fl_max(low, fl_min(x, high)); }

FL_INLINE fl_interval fl_rows_of_group(const fl_paged_attention_problem *p, int group) {
    const int batch = p->step.attention.batch, first = fl_clamp(p->rows.groups[group], 0, batch);
    const int most = (int)fl_min(batch, first + p->rows.largest_group);
    const fl_interval rows = {first, fl_clamp(p->rows.groups[group + 1], first, most)};
    return rows;
}

/* The keys of one row in this step, by their positions. */
typedef struct {
    int shared;     /* how many are the prompt's */
    int first, end; /* those that it sees. The last is the new one. A row that is not running sees none. */
    int own_col;    /* where its own pages start in the table */
} fl_paged_keys;

FL_INLINE fl_paged_keys fl_keys_of_row(const fl_paged_attention_problem *p, int row) {
    const int most = p->pool.cols * FL_PAGE_TOKENS, window = p->step.attention.mask.window;
    fl_paged_keys keys;
    keys.shared = fl_clamp(p->rows.shared_lengths[row], 0, most);
    keys.own_col = (int)fl_ceil_div(keys.shared, FL_PAGE_TOKENS);
    keys.end = keys.shared +
               fl_clamp((int64_t)p->rows.own_lengths[row] + fl_current_step(p->step.clock), 0, most) + 1;
    keys.first = window ? (int)fl_max(0, keys.end - window) : 0;
    if (p->rows.statuses[row] != FL_ROW_RUNNING) keys.first = keys.end;
    return keys;
}

/* One KV head's [FL_PAGE_TOKENS, dim] keys (side 0) or values. NULL if the table names no page there. */
FL_INLINE void *fl_page_of(const fl_paged_attention_problem *p, int row, int col, int side, int kv_head) {
    const fl_attention_problem *a = &p->step.attention;
    const int page = col < p->pool.cols ? p->pool.table[(int64_t)row * p->pool.cols + col] : -1;
    const int64_t head_bytes = (int64_t)FL_PAGE_TOKENS * a->dim * fl_float_bytes(a->q.dtype);
    for (int chunk = 0, first = 0; page >= 0 && chunk < p->pool.chunks; first = p->pool.ends[chunk++])
        if (page < p->pool.ends[chunk])
            return p->pool.bases[chunk] + (page - first) * p->pool.page_bytes + p->offset_bytes +
                   (side * a->kv_heads + kv_head) * head_bytes;
    return NULL;
}

#endif
