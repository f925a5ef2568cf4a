// What the chains and the gradients are written in: GEMMs of 64 rows, by four warps with 16 rows each, and a
// ring of stages in shared memory.
//
// An engine starts GEMMs and waits for them. Between the two, nothing may touch a GEMM's registers. The one
// here has finished each by the time it returns; sm90/delta_rule.cu has the asynchronous one.
#pragma once

#include "cuda/delta/rule.cuh"

namespace fl::delta {

constexpr int THREADS = 2 * WARPGROUP;

// The warp's first row of its warpgroup's results.
FL_DEVICE int first_row() { return fresh_thread_index() / 32 % 4 * 16; }

// A side of a GEMM: panels that lie side by side, and the way in which the summed index runs through them.
template <Reduction REDUCTION, int ROWS>
struct Panels {
    const Tile<ROWS, 64> *first;
};

template <int ROWS>
FL_DEVICE Panels<ALONG_ROWS, ROWS> rows_of(const Tile<ROWS, 64> *first) {
    return {first};
}

template <int ROWS>
FL_DEVICE Panels<DOWN_COLUMNS, ROWS> columns_of(const Tile<ROWS, 64> *first) {
    return {first};
}

// The warp's rows of a panel, or of its transpose.
template <Reduction REDUCTION>
FL_DEVICE Rounded<64> own_part(Panels<REDUCTION, CHUNK> panel) {
    Rounded<64> x;
    const auto fragments = operand<LEFT, REDUCTION>(*panel.first, first_row());
    UNROLLED (step, 4) x.fragments[step] = fragments(0, step);
    return x;
}

struct PortableEngine {
    // c = a b, or c += a b if it `adds`, summing over DEPTH.
    template <typename T, int DEPTH, int COLS, typename Left, typename Right>
    static FL_DEVICE void start(Accumulator<16, COLS> &c, Left &&a, Right b, bool adds) {
        if (!adds) c = {};
        multiply_add<T, DEPTH>(c, reader<LEFT>(a), reader<RIGHT>(b));
        if constexpr (!std::is_lvalue_reference_v<Left>)
            __syncwarp(); // or the next GEMM's loads would start early, and spill
    }

    // c += a (b + low), as one GEMM.
    template <typename T, int DEPTH, int COLS, typename Right>
    static FL_DEVICE void start(Accumulator<16, COLS> &c, Rounded<DEPTH> &a, Right b, Right low) {
        start<T, DEPTH>(c, a, low, true), start<T, DEPTH>(c, a, b, true);
    }

    // For all but the latest PENDING GEMMs. `results` are those that the caller goes on to use.
    template <int PENDING, typename... Results>
    static FL_DEVICE void wait(Results &...) {}

    // Between a thread's writes to shared memory and the barrier after which a GEMM reads them.
    static FL_DEVICE void publish() {}

    // Writes the warp's rows as a panel's columns.
    static FL_DEVICE void store_transposed(Panel &panel, Rounded<64> &x) {
        const auto cursor = panel.at(Square::row_of(0), first_row() + Square::col_of(0));
        __syncwarp(); // other lanes have read these places
        UNROLLED (r, 2)
            UNROLLED (j, 8) {
                uint32_t word;
                asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                             : "=r"(word)
                             : "r"(x.pair(r, j)));
                *(uint32_t *)__cvta_shared_to_generic(cursor.plus(8 * j, 8 * r)) = word;
            }
    }

  private:
    template <Side, int COLS>
    static FL_DEVICE auto reader(const Rounded<COLS> &x) {
        return [&x](int, int step) { return x.fragments[step]; };
    }

    // To a cursor, the next panel is so many more rows of the first.
    template <Side SIDE, Reduction REDUCTION, int ROWS>
    static FL_DEVICE auto reader(Panels<REDUCTION, ROWS> x) {
        return [first = operand<SIDE, REDUCTION>(*x.first, SIDE == LEFT ? first_row() : 0)](int piece,
                                                                                            int step) {
            return REDUCTION == ALONG_ROWS ? first(piece + step / 4 * ROWS / 16, step % 4)
                                           : first(piece % 4, step + piece / 4 * ROWS / 16);
        };
    }
};

// One predicated instruction, where the compiler would branch round the address's arithmetic.
FL_DEVICE void store_if(void *to, const uint32_t (&words)[4], bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(words[0]),
        "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(to), "r"((int)wanted)
        : "memory");
}

// Stores each thread's columns of every 32 side by side, with no shuffle: pair i of lane j takes the place of
// pair j of lane i. Doing that twice restores the order.
template <int COLS, typename Matrix, typename Wanted>
FL_DEVICE void store_interleaved(Rounded<COLS> &x, Matrix matrix, Wanted is_wanted) {
    const int first = first_row(), col = lane_index() % 4 * WIDE;
    UNROLLED (r, 2) {
        const int row = first + Square::row_of(r);
        UNROLLED (j, COLS / 32)
            store_if(address_of(matrix, row, col) + 64 * j,
                     {x.pair(r, 4 * j), x.pair(r, 4 * j + 1), x.pair(r, 4 * j + 2), x.pair(r, 4 * j + 3)},
                     is_wanted(row, col + 32 * j));
    }
}

// ---- Copies ----

// One of COUNT threads that move panels. It always has the same packs of each, so it needs no barrier between
// its own reads and writes.
template <int COUNT>
struct Copier {
    static constexpr int PACKS = CHUNK * 8 / COUNT, ROW_STEP = COUNT / 8;
    const unsigned thread = fresh_thread_index() % COUNT;
    const int first = thread / 8, col = thread % 8 * WIDE;

    FL_DEVICE int row(int i) const { return first + i * ROW_STEP; }
    FL_DEVICE uint32_t place(const Panel &panel, int i) const {
        return shared_address(&panel) + (thread ^ first % 8) * 16 + i * COUNT * 16;
    }

    template <typename T>
    FL_DEVICE Pack<T, WIDE> &pack(Panel &panel, int i) const {
        return *static_cast<Pack<T, WIDE> *>(__cvta_shared_to_generic(place(panel, i)));
    }

    // Starts copying what is_wanted(row, col) accepts. The rest becomes zero.
    template <int PANELS = 1, typename Matrix, typename Wanted>
    FL_DEVICE void fetch(Panel *panels, Matrix matrix, Wanted is_wanted) const {
        UNROLLED (i, PACKS)
            UNROLLED (j, PANELS)
                copy_async(place(panels[j], i), address_of(matrix, row(i), col) + 128 * j,
                           is_wanted(row(i), col + 64 * j));
    }

    template <typename Record>
    FL_DEVICE void fetch(Record &to, const Record &from) const {
        static_assert(sizeof(Record) <= 16 * COUNT && sizeof(Record) % 16 == 0, "a thread takes one pack");
        if (16 * thread < sizeof(Record))
            copy_async(shared_address(&to) + 16 * thread, (const char *)&from + 16 * thread, true);
    }
};

// Which packs to move.
struct Within {
    int rows, cols;
    FL_DEVICE bool operator()(int row, int col) const { return row < rows && col < cols; }
};

struct Everything {
    FL_DEVICE bool operator()(int, int) const { return true; }
};

// ---- The ring ----

constexpr int MAX_STAGES = 3;

// Shared ends with `ring`, of which only the stages that fit the GPU exist.
template <typename Shared>
Grid ring_grid(const fl_call *call, int64_t blocks, int &stages) {
    constexpr int STAGE_BYTES = sizeof(Shared::ring[0]),
                  OTHER_BYTES = sizeof(Shared) - MAX_STAGES * STAGE_BYTES;
    static_assert(OTHER_BYTES + STAGE_BYTES <= 99 << 10, "one stage fits every GPU");
    static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "and all of them fit Hopper");
    stages = (int)fl_min(MAX_STAGES, (gpu_of(call).shared_bytes - OTHER_BYTES) / STAGE_BYTES);
    return {blocks, dim3(THREADS), OTHER_BYTES + stages * STAGE_BYTES, IN_TURN, 0};
}

// fetch(stage, step) starts a step's copies. It is called past the last step too, and must then start none.
// Every thread of the block calls `next` equally often.
template <typename Engine, typename Stage, typename Fetch>
class Ring {
    Stage *const ring;
    const int stages;
    const bool fetches; // whether this thread does
    Fetch fetch;
    int fetched = 0, filling = 0;

    FL_DEVICE void fetch_next() {
        if (fetches) fetch(ring[filling], fetched);
        commit_copies();
        fetched++, filling = filling + 1 < stages ? filling + 1 : 0;
    }

    template <int NEWEST>
    FL_DEVICE void land() const {
        if (fetches) wait_for_older_copies<NEWEST>(), Engine::publish();
    }

  public:
    FL_DEVICE Ring(Engine, Stage *ring, int stages, bool fetches, Fetch fetch)
        : ring(ring), stages(stages), fetches(fetches), fetch(fetch) {
#pragma unroll 1
        while (fetched < stages - 1) fetch_next();
    }

    // Its barrier frees the previous step's stage for the step that is furthest ahead.
    FL_DEVICE Stage &next() {
        static_assert(MAX_STAGES == 3, "the count of pending copies is a constant of the instruction");
        stages == 3 ? land<1>() : land<0>();
        __syncthreads();
        fetch_next();
        if (stages == 1) land<0>(), __syncthreads();
        return ring[filling];
    }
};

} // namespace fl::delta
