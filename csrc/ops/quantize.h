/* The int8 grid that a range stands for, shared by every back end. */
#ifndef FUSEDLM_QUANTIZE_H
#define FUSEDLM_QUANTIZE_H

#include <float.h>

#include "ops/backend.h"

#define FL_LOWEST_LEVEL (-128.0f)
#define FL_HIGHEST_LEVEL 127.0f

/* Adding this and taking it away rounds a level to the nearest even integer. Like a trip through int8, and
 * unlike rintf, it never leaves a negative zero. */
#define FL_ROUNDER 0x1.8p23f

/* The distance between levels. It has a floor, so that a range of zero does not give 0 / 0. */
FL_INLINE float fl_quantization_step(float amax) {
    const float step = amax / FL_HIGHEST_LEVEL;
    return step < FLT_MIN ? FLT_MIN : step;
}

#endif
