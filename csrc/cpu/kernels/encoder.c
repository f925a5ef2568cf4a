/* What an encoder layer does between its GEMMs and its attention. */
#include <inttypes.h>
#include <string.h>

#include "cpu/kernels/kernels.h"

fl_status PER_ISA(add_norm)(const fl_call *call, const fl_add_norm_problem *p) {
    const fl_norm_forward_problem norm = {p->rows, p->width, p->x,        p->residual,   p->weight,
                                          p->bias, p->y,     .sum = p->x, .eps = p->eps, .centered = true};
    FL_TRY(PER_ISA(norm_forward)(call, &norm));
    if (!p->y_levels.data) return FL_OK;
    return PER_ISA(quantize)(call, &(fl_quantize_problem){p->rows, p->width, p->y, p->y_levels});
}

static void move_rows(const void *job, int64_t begin, int64_t end) {
    const fl_pack_rows_problem *p = job;
    const size_t bytes = p->width * fl_float_bytes(p->padded.dtype);
    for (int64_t row = begin; row < end; row++) {
        const int64_t slot = p->slots[row];
        const bool kept = slot >= 0 && slot < p->packed_rows;
        void *padded = fl_rows_from(p->padded, row, 0).data;
        void *packed = kept ? fl_rows_from(p->packed, slot, 0).data : NULL;
        if (kept)
            memcpy(p->unpack ? padded : packed, p->unpack ? packed : padded, bytes);
        else if (p->unpack)
            memset(padded, 0, bytes);
    }
}

/* It counts in the packed matrix, which is yet to be filled and has at least 16 bytes for each row. */
static fl_status check_slots(const fl_call *call, const fl_pack_rows_problem *p) {
    int64_t *takers = memset(p->packed.data, 0, p->packed_rows * sizeof *takers);
    for (int64_t row = 0; row < p->rows; row++)
        if (p->slots[row] >= 0 && p->slots[row] < p->packed_rows) takers[p->slots[row]]++;
    for (int64_t slot = 0; slot < p->packed_rows; slot++)
        if (takers[slot] != 1)
            return fl_fail(call->context, FL_ERROR_INDEX,
                           "slots holds %" PRId64 " for %" PRId64
                           " tokens, but must hold each number below %" PRId64 " once",
                           slot, takers[slot], p->packed_rows);
    return FL_OK;
}

fl_status PER_ISA(pack_rows)(const fl_call *call, const fl_pack_rows_problem *p) {
    if (!p->unpack) FL_TRY(check_slots(call, p));
    fl_parallel_ranges(call, p->rows, p->width, move_rows, p);
    return FL_OK;
}
