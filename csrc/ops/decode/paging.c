#include "ops/decode/paging.h"

#include <inttypes.h>

#define MAX_TABLE_COLS (1 << 22) /* so that positions fit an int */

static fl_status check_chunk(const fl_call *call, const fl_tensor *chunk, fl_dtype dtype, fl_pool *pool) {
    const int64_t elements = pool->chunks ? pool->page_bytes / fl_float_bytes(dtype) : FL_ANY;
    FL_TRY(fl_check(call, "chunks", chunk, FL_DTYPE(dtype) | FL_OUTPUT | FL_CONTIGUOUS,
                    FL_SHAPE(FL_ANY, elements)));
    FL_TRY(fl_check_aligned(call, "chunks", chunk));
    const int64_t end = (pool->chunks ? pool->ends[pool->chunks - 1] : 0) + chunk->shape[0];
    pool->page_bytes = chunk->shape[1] * fl_float_bytes(dtype);
    FL_REQUIRE(call, end <= FL_MAX_COUNT && pool->page_bytes % 16 == 0,
               "chunks must have at most 2^30 pages, each a multiple of 16 bytes");
    pool->bases[pool->chunks] = chunk->data, pool->ends[pool->chunks++] = (int32_t)end;
    return FL_OK;
}

static fl_status check_pool(const fl_call *call, const fl_page_pool *given, int64_t rows, fl_dtype dtype,
                            fl_pool *pool) {
    FL_TRY(fl_check(call, "table", given->table, FL_DTYPE(FL_INT32) | FL_CONTIGUOUS, FL_SHAPE(rows, FL_ANY)));
    FL_REQUIRE(call, given->table->shape[1] <= MAX_TABLE_COLS,
               "table has %" PRId64 " columns, but may have at most 2^22", given->table->shape[1]);
    pool->table = given->table->data, pool->cols = (int)given->table->shape[1];
    for (int i = 0; i < FL_MAX_CHUNKS && given->chunks[i].data; i++)
        FL_TRY(check_chunk(call, given->chunks[i].data, dtype, pool));
    return FL_OK;
}

fl_status fl_check_paging(const fl_call *call, const fl_paged_cache *given, const fl_sample_problem *sampler,
                          fl_dtype dtype, fl_paging *paging) {
    const fl_rule rule = FL_DTYPE(FL_INT32) | FL_CONTIGUOUS;
    const int64_t rows = sampler->rows;
    FL_TRY(fl_check(call, "shared_lengths", given->shared_lengths, rule, FL_SHAPE(rows)));
    FL_TRY(fl_check(call, "own_lengths", given->own_lengths, rule, FL_SHAPE(rows)));
    FL_TRY(fl_check(call, "groups", given->groups, rule, FL_SHAPE(FL_ANY)));
    const int64_t groups = given->groups->shape[0] - 1;
    FL_REQUIRE(call,
               groups >= 1 && groups <= rows && given->largest_group >= 1 && given->largest_group <= rows,
               "%" PRId64 " rows cannot be in %" PRId64 " groups of at most %" PRId64, rows, groups,
               given->largest_group);
    paging->rows = (fl_paged_rows){given->shared_lengths->data, given->own_lengths->data,
                                   given->groups->data,         (int)groups,
                                   (int)given->largest_group,   sampler->statuses};
    for (int i = 0; i < FL_MAX_POOLS && given->pools[i].table; i++)
        FL_TRY(check_pool(call, &given->pools[i], rows, dtype, &paging->pools[i]));
    return FL_OK;
}

fl_status fl_check_pages(const fl_sequence *s, fl_pages pages, int64_t kv_cols,
                         fl_paged_attention_problem *p) {
    FL_REQUIRE(&s->call, pages.pool >= 0 && pages.pool < FL_MAX_POOLS && pages.of->pools[pages.pool].chunks,
               "pool is %" PRId64 ", but there is none such", pages.pool);
    p->rows = pages.of->rows, p->pool = pages.of->pools[pages.pool];
    const int64_t size = fl_float_bytes(s->dtype), elements = p->pool.page_bytes / size;
    FL_REQUIRE(
        &s->call,
        pages.offset >= 0 && pages.offset <= elements - 2 * FL_PAGE_TOKENS * kv_cols && pages.offset % 8 == 0,
        "page_offset is %" PRId64 ", but must be a multiple of 8 that leaves room in a page of %" PRId64,
        pages.offset, elements);
    p->offset_bytes = pages.offset * size;
    return FL_OK;
}

#define FL_ARGS fl_chunk
static const fl_parameter chunk_table[] = FL_TABLE(FL_IN_OUT(data));
#undef FL_ARGS

#define FL_ARGS fl_page_pool
static const fl_parameter pool_table[] = FL_TABLE(FL_STRUCTS(chunks, chunk_table), FL_IN(table));
#undef FL_ARGS

#define FL_ARGS fl_paged_cache
const fl_parameter fl_paged_cache_table[] = FL_TABLE(FL_STRUCTS(pools, pool_table), FL_IN(shared_lengths),
                                                     FL_IN(own_lengths), FL_IN(groups), FL_IN(largest_group));
