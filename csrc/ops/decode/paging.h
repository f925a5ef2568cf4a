/* The checks of a decoder's paged KV cache. */
#ifndef FUSEDLM_PAGING_H
#define FUSEDLM_PAGING_H

#include "ops/sequence.h"

typedef struct {
    fl_paged_rows rows;
    fl_pool pools[FL_MAX_POOLS];
} fl_paging;

/* One layer's part of that. */
typedef struct {
    const fl_paging *of; /* NULL if the cache is dense */
    int64_t pool, offset;
} fl_pages;

extern const fl_parameter fl_paged_cache_table[];

/* `paging` starts as zeros. */
fl_status fl_check_paging(const fl_call *call, const fl_paged_cache *given, const fl_sample_problem *sampler,
                          fl_dtype dtype, fl_paging *paging);
/* Sets all of the problem but its step. A token has `kv_cols` keys, and as many values. */
fl_status fl_check_pages(const fl_sequence *s, fl_pages pages, int64_t kv_cols,
                         fl_paged_attention_problem *p);

#endif
