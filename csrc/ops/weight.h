/* The formats that a weight may be stored in. A new one is a row of the table in weight.c, and a kernel. */
#ifndef FUSEDLM_WEIGHT_H
#define FUSEDLM_WEIGHT_H

#include "ops/parameters.h"
#include "ops/sequence.h"

typedef struct fl_weight_format fl_weight_format;

/* A checked fl_weight. */
typedef struct {
    const fl_weight_format *format;
    int64_t in, out;
    fl_rows data;       /* its stride counts elements of its dtype */
    const void *scales; /* in int8 */
    bool transposed;
    fl_packed packed; /* in the formats that have an fl_packing, in place of the three above */
} fl_stored_weight;

struct fl_weight_format {
    const char *name;
    bool is_float; /* a GEMM can read it where it lies, it can be trained, and a cast of it is worth saving */
    /* Sets all but the format. `in` and `out` arrive as the sizes that are needed, or FL_ANY. */
    fl_status (*check)(const fl_call *, const fl_weight *, fl_rule floats, fl_stored_weight *);
    /* Writes it as floats, by the time that the queued copies have run. NULL if no half can use it. */
    fl_status (*expand)(fl_sequence *, const fl_stored_weight *, fl_rows out);
};

/* `floats` are the dtypes that a float weight may have. */
fl_status fl_check_weight(const fl_call *call, const fl_weight *given, int64_t in, int64_t out,
                          fl_rule floats, fl_stored_weight *w);

/* The part that makes `count` outputs from `first` on, of a weight that can be expanded. */
fl_stored_weight fl_weight_part(fl_stored_weight w, int64_t first, int64_t count);

/* Of fl_weight, fl_linear_parameters and fl_norm_parameters. */
extern const fl_parameter fl_weight_table[], fl_linear_table[], fl_norm_table[];

#endif
