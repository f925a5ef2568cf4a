// Chooses the family of attention kernels for each call. They agree on the logsumexp and on dropout's
// mask, so one's backward pass can follow another's forward.
#include "cuda/attention.cuh"

namespace fl {
namespace {

bool suits_decode(const fl_attention_problem &p) {
    if (p.dropout.seed || p.mask.cu_seqlens_q.data) return false;
    return chosen_family() == FL_DECODE_KERNELS;
}

#ifdef FL_HOPPER
constexpr int FEWEST_HOPPER_QUERIES = 64; // below this, its tiles are mostly empty and its setup costs more

// The copy engine cannot describe an empty tensor, or one that repeats or runs backward.
bool can_be_mapped(fl_heads x, Extent extent) {
    const auto fits = [](int size, int64_t stride) {
        return size == 1 || (stride > 0 && stride < 1ll << 39);
    };
    return extent.rows > 0 && fits(extent.batch, x.batch_stride) && fits(extent.rows, x.seq_stride) &&
           fits(extent.heads, x.head_stride);
}

bool suits_hopper(const fl_call *call, const fl_attention_problem &p) {
    if (!prefers_hopper(call, p.mask.q_len >= FEWEST_HOPPER_QUERIES)) return false;
    return can_be_mapped(p.q, query_extent(p)) && can_be_mapped(p.k, key_extent(p)) &&
           can_be_mapped(p.v, key_extent(p)) && (!p.dout.data || can_be_mapped(p.dout, query_extent(p)));
}
#endif

} // namespace

fl_status attention_forward(const fl_call *call, const fl_attention_problem *p) {
    if (suits_decode(*p)) return decode::attention_forward(call, *p);
#ifdef FL_HOPPER
    if (suits_hopper(call, *p)) return sm90::attention_forward(call, *p);
#endif
    return portable::attention_forward(call, *p);
}

fl_status attention_backward(const fl_call *call, const fl_attention_problem *p) {
#ifdef FL_HOPPER
    if (suits_hopper(call, *p)) return sm90::attention_backward(call, *p);
#endif
    return portable::attention_backward(call, *p);
}

} // namespace fl
