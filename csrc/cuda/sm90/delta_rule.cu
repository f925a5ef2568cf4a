// The delta rule's chains and gradients with wgmma. delta/engine.cuh has the contract of an engine.
#include "cuda/delta/passes.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fl::delta {
namespace {

struct HopperEngine {
    template <typename T, int DEPTH, int COLS, typename Left, typename Right>
    static FL_DEVICE void start(Accumulator<16, COLS> &c, Left &&a, Right b, bool adds) {
        if (adds) sm90::pin(c);
        sm90::start_wgmma<T, DEPTH>(c, side(a), side(b), adds);
    }

    template <typename T, int DEPTH, int COLS, typename Right>
    static FL_DEVICE void start(Accumulator<16, COLS> &c, Rounded<DEPTH> &a, Right b, Right low) {
        using Side = decltype(side(b));
        sm90::pin(c), sm90::pin(a), sm90::fence_wgmma();
        UNROLLED (i, 2)
            UNROLLED (step, DEPTH / 16)
                sm90::wgmma<Side::TRANSPOSED>(T{}, c, a.fragments[step], side(i ? b : low).descriptor(step),
                                              true);
        sm90::commit_wgmma();
    }

    template <int PENDING, typename... Results>
    static FL_DEVICE void wait(Results &...results) {
        sm90::wait_for_wgmma<PENDING>(results...);
    }

    static FL_DEVICE void publish() { sm90::publish_shared_stores(); }

    static FL_DEVICE void store_transposed(Panel &panel, Rounded<64> &x) {
        const auto cursor = operand<LEFT, DOWN_COLUMNS>(panel, first_row()).cursor;
        UNROLLED (step, 4) sm90::store_transposed_fragment(cursor.plus(16 * step, 0), x.fragments[step]);
    }

  private:
    template <int COLS>
    static FL_DEVICE Rounded<COLS> &side(Rounded<COLS> &x) {
        return x;
    }

    template <Reduction REDUCTION, int ROWS>
    static FL_DEVICE sm90::SharedOperand<REDUCTION, sizeof(Tile<ROWS, 64>)> side(Panels<REDUCTION, ROWS> x) {
        return {shared_address(x.first)};
    }
};

} // namespace

fl_status run_on_hopper(const fl_call *call, const Job &job, bool backward) {
    return run_on<HopperEngine>(call, job, backward);
}

} // namespace fl::delta
