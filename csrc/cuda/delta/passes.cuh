// What comes between `prepare` and `finish_gates`, on one engine.
#pragma once

#include "cuda/delta/chain.cuh"
#include "cuda/delta/gradients.cuh"

namespace fl::delta {

template <typename Engine>
fl_status run_on(const fl_call *call, const Job &job, bool backward) {
    return with_half_type(job.p.q.dtype, [&](auto type) {
        FL_TRY((chain::run_chains<decltype(type), Engine>(call, job, backward)));
        return backward ? gradients::run<decltype(type), Engine>(call, job) : FL_OK;
    });
}

} // namespace fl::delta
