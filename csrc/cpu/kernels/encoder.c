/* What an encoder layer does between its products and its attention. */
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
        void *padded = fl_rows_from(p->padded, row, 0).data;
        if (slot >= 0 && slot < p->packed_rows) {
            void *packed = fl_rows_from(p->packed, slot, 0).data;
            memcpy(p->unpack ? padded : packed, p->unpack ? packed : padded, bytes);
        } else if (p->unpack) {
            memset(padded, 0, bytes);
        }
    }
}

fl_status PER_ISA(pack_rows)(const fl_call *call, const fl_pack_rows_problem *p) {
    fl_parallel_ranges(call, p->rows, p->width, move_rows, p);
    return FL_OK;
}
