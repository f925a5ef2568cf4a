/* A Linear for inference, in int8 or in float, as a step of a sequence. */
#ifndef FUSEDLM_INT8_H
#define FUSEDLM_INT8_H

#include "ops/weight.h"

typedef struct {
    int64_t in, out;
    fl_rows weight, bias;
    fl_levels levels; /* in place of the weight */
    const float *weight_steps;
    float input_step; /* 0 in float */
} fl_projection;

/* An activation: its values, its levels, or both. */
typedef struct {
    fl_rows values;
    fl_levels levels;
} fl_operand;

#define FL_NO_FUNCTION (-1)

/* Errors call its tensors NAME.weight and so on. `out` may be FL_ANY, and `floats` is the bias's dtypes. */
fl_status fl_check_projection(const fl_call *call, const char *name, const fl_linear_parameters *given,
                              int64_t in, int64_t out, fl_rule floats, fl_projection *p);

/* Room for the levels that `reader` multiplies; none if it is in float. */
fl_levels fl_push_levels(fl_sequence *s, const fl_projection *reader);

/* y = function(p(x)). If x lacks the levels that p needs, it gains them. y has levels only if p is in int8,
 * and then it has no values, and shares the flags of x's levels. */
fl_status fl_project(fl_sequence *s, const fl_projection *p, fl_operand *x, int function, fl_operand y);

/* The results of at most FL_MAX_INT8_GEMMS Linears of one shape, side by side in y. */
fl_status fl_project_together(fl_sequence *s, const fl_projection *p, int count, fl_operand *x, fl_rows y);

#endif
