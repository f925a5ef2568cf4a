/* The arithmetic of fl_gains, for every back end. */
#ifndef FUSEDLM_GAINS_H
#define FUSEDLM_GAINS_H

#include <math.h>

#include "ops/backend.h"

/* `squares` is the sum over a row or column of `in`. One of zeros, or one that is not finite, gets 1. */
FL_INLINE void fl_store_gain(const fl_gains *g, int index, float squares) {
    const float length = sqrtf(squares) * fabsf(g->scale);
    int exponent = 2;
    if (length > 0x1p-100f && length < 0x1p100f) frexpf(length, &exponent);
    g->out[index] = ldexpf(1, 2 - exponent), g->out[g->count + index] = ldexpf(1, exponent - 2);
}

#endif
