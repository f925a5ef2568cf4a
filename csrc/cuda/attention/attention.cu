// Chooses the family of attention kernels for each call. They agree on the logsumexp and on dropout's
// mask, so one's backward pass can follow another's forward.
#include "cuda/attention/attention.cuh"

namespace fl {
namespace {

// Up to here, each head has at most one job. On an H100, the decode kernels were 1.4 to 12 times as fast as
// the portable ones, with 1 and 32 rows of 32 to 4096 keys.
constexpr int MAX_DECODE_QUERIES = 16;

bool suits_decode(const fl_attention_problem &p) {
    if (p.dropout.seed || p.mask.cu_seqlens_q.data || p.cast.codes) return false;
    const bool has_documents = p.mask.key_range && p.mask.q_len > 1; // it would not keep NaN within each
    if (p.dim > MAX_TILE_WIDTH) return !has_documents && !p.lse;
    const int family = chosen_family();
    if (family != FL_FASTEST_KERNELS) return family == FL_DECODE_KERNELS;
    return !has_documents && p.mask.q_len <= MAX_DECODE_QUERIES && p.mask.k_len > p.mask.q_len;
}

fl_status require_tiles(const fl_call *call, const fl_attention_problem &p) {
    if (p.dim <= MAX_TILE_WIDTH) return FL_OK;
    return fl_fail(call->context, FL_ERROR_VALUE,
                   "q has head dim %d, but on CUDA it is at most %d with gradients, dropout or documents",
                   p.dim, MAX_TILE_WIDTH);
}

#ifdef FL_HOPPER
constexpr int MIN_HOPPER_QUERIES = 64; // below this, its tiles are mostly empty and its setup costs more

// TMA cannot describe an empty tensor, or one that repeats or runs backward.
bool can_be_mapped(fl_heads x, Extent extent) {
    const auto fits = [](int size, int64_t stride) {
        return size == 1 || (stride > 0 && stride < 1ll << 39);
    };
    return extent.rows > 0 && fits(extent.batch, x.batch_stride) && fits(extent.rows, x.seq_stride) &&
           fits(extent.heads, x.head_stride);
}

bool suits_hopper(const fl_call *call, const fl_attention_problem &p) {
    if (!prefers_hopper(call, p.mask.q_len >= MIN_HOPPER_QUERIES)) return false;
    return can_be_mapped(p.q, query_extent(p)) && can_be_mapped(p.k, key_extent(p)) &&
           can_be_mapped(p.v, value_extent(p)) && (!p.dout.data || can_be_mapped(p.dout, out_extent(p)));
}
#endif

} // namespace

fl_status attention_forward(const fl_call *call, const fl_attention_problem *p) {
    if (suits_decode(*p)) return decode::attention_forward(call, *p);
    FL_TRY(require_tiles(call, *p));
#ifdef FL_HOPPER
    if (suits_hopper(call, *p)) return sm90::attention_forward(call, *p);
#endif
    return portable::attention_forward(call, *p);
}

fl_status attention_backward(const fl_call *call, const fl_attention_problem *p) {
    FL_TRY(require_tiles(call, *p));
#ifdef FL_HOPPER
    if (suits_hopper(call, *p)) return sm90::attention_backward(call, *p);
#endif
    return portable::attention_backward(call, *p);
}

} // namespace fl
