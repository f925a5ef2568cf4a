/* The MLP core, for another core that holds one. Its pass must start `own` with an fl_mlp. */
#ifndef FUSEDLM_MLP_H
#define FUSEDLM_MLP_H

#include "ops/decode/projection.h"

typedef struct {
    fl_linears linears; /* the inputs are gate and up, apart or as one; or if not gated, just one */
    int64_t function;
    bool gated;
    float dropout;
} fl_mlp_parameters;

typedef struct {
    fl_nonlinearity f;
    fl_dropout dropout;
} fl_mlp;

extern const fl_parameter fl_mlp_table[];

fl_status fl_bind_mlp(const fl_sequence *s, fl_pass *h, const void *given, const void *gradients,
                      fl_saved *saved);
fl_status fl_mlp_forward(fl_sequence *s, fl_pass *h);
fl_status fl_mlp_backward(fl_sequence *s, fl_pass *h);
fl_status fl_check_mlp_decode(const fl_sequence *s, fl_pass *h, const void *given, fl_clock clock);
fl_status fl_mlp_decode(fl_sequence *s, fl_pass *h);

#endif
