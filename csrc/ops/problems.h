/* What each kernel is asked to do. Problems arrive checked, as plain pointers, sizes and element strides. */
#ifndef FUSEDLM_PROBLEMS_H
#define FUSEDLM_PROBLEMS_H

#include "ops/problems/casts.h"
#include "ops/problems/decode.h"
#include "ops/problems/elementwise.h"
#include "ops/problems/encoder.h"
#include "ops/problems/gemm.h"
#include "ops/problems/losses.h"
#include "ops/problems/mixers.h"

#endif
