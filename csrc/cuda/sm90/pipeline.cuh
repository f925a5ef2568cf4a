// How the warps of a block hand work to each other. One warp produces; warpgroups consume.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace fl::sm90 {

// What only wgmma reads, one lane can release for its warp; what threads load for themselves, each must.
enum Readers { BY_WARPS, BY_THREADS };

// Guards STAGES buffers that items pass through in order. Both sides count the items from zero.
template <int STAGES, Readers READERS>
struct Ring {
    Barrier full[STAGES], empty[STAGES];

    FL_DEVICE void init(int warpgroups, int producers = 1) {
        UNROLLED (stage, STAGES)
            full[stage].init(producers),
                empty[stage].init(warpgroups * (READERS == BY_WARPS ? 4 : WARPGROUP));
    }

    FL_DEVICE void wait(unsigned item) { full[item % STAGES].wait(item / STAGES); }

    FL_DEVICE void release(unsigned item) {
        if (READERS == BY_THREADS || elect_one()) empty[item % STAGES].arrive();
    }
};

// The producing warp.
class Producer {
    Barrier &inspection; // for one arrival
    unsigned inspections = 0;

  public:
    FL_DEVICE explicit Producer(Barrier &inspection) : inspection(inspection) {}

    // Once the item's buffer is free, one lane calls load(stage, barrier), which starts copies of `bytes` and
    // may write to shared memory.
    template <int STAGES, Readers READERS, typename Load>
    FL_DEVICE void fill(Ring<STAGES, READERS> &ring, unsigned item, int bytes, Load load) {
        fill(ring, item, bytes, load, false, [](int) {});
    }

    // A weight of zero does not cancel a NaN, and TMA cannot skip rows. So if the item is
    // `dirty`, the warp waits for it and calls scrub(stage) before the consumers see it.
    template <int STAGES, Readers READERS, typename Load, typename Scrub>
    FL_DEVICE void fill(Ring<STAGES, READERS> &ring, unsigned item, int bytes, Load load, bool dirty,
                        Scrub scrub) {
        const int stage = item % STAGES;
        ring.empty[stage].wait(item / STAGES - 1);
        if (elect_one()) {
            Barrier &landed = dirty ? inspection : ring.full[stage];
            load(stage, landed);
            landed.arrive_expecting(bytes);
        }
        if (!dirty) return;
        inspection.wait(inspections++);
        scrub(stage);
        publish_shared_stores();
        __syncwarp();
        if (elect_one()) ring.full[stage].arrive();
    }
};

// Blocks stay for the whole kernel, and claim jobs in the schedule's order. None is set aside for a block, so
// a block that another kernel keeps off the GPU holds nothing up.
class Tickets {
    unsigned *taken, claimed = 0;

  public:
    FL_DEVICE explicit Tickets(unsigned *taken) : taken(taken) { claim(); }
    // Claiming late keeps the load even. The answer is not awaited until current().
    FL_DEVICE void claim() {
        if (lane_index() == 0) claimed = atomicAdd(taken, 1);
    }
    FL_DEVICE unsigned current() const { return uniform(claimed); }
};

// Passes the tensor cores round the warpgroups, so that one multiplies while the others exponentiate.
// It takes the named barriers from 1 to GROUPS.
template <int GROUPS, bool USED = true>
class Baton {
    static_assert(GROUPS < 16, "a block has 16 named barriers, and __syncthreads takes the first");
    int group;

  public:
    FL_DEVICE explicit Baton(int group) : group(group) {
        if (group == GROUPS - 1) pass();
    }
    FL_DEVICE void take() const {
        if (USED) named_wait(1 + group, 2 * WARPGROUP);
    }
    FL_DEVICE void pass() const {
        if (USED) named_arrive(group == GROUPS - 1 ? 1 : 2 + group, 2 * WARPGROUP);
    }
};

// After one thread has initialised the barriers.
FL_DEVICE void begin_pipeline() {
    publish_shared_stores();
    __syncthreads();
    follow_previous_kernel();
}

// Zeroes the count of jobs taken, for the persistent kernel that is launched next.
fl_status reset_counter(const fl_call *call, unsigned *counter);

template <typename Shared>
Grid persistent_grid(const Gpu &gpu, int64_t jobs, int threads) {
    static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "a block has no more shared memory");
    return {fl_min(jobs, gpu.sm_count), dim3(threads), sizeof(Shared), EARLY, 0};
}

} // namespace fl::sm90
