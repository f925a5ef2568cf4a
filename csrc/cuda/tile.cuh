// Tiles of 16-bit elements in shared memory, and a warp's GEMMs over them: cp.async, ldmatrix and
// mma.sync, which every GPU from sm_80 on has.
#pragma once

#include "cuda/vector.cuh"

namespace fl {

constexpr int WARPGROUP = 128; // threads

// Marks a value that a whole warp shares, so that it and what follows from it can live in uniform registers.
FL_DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }
FL_DEVICE int lane_index() { return threadIdx.x % 32; }
FL_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }
FL_DEVICE int warpgroup_index() { return warp_index() / 4; }

// threadIdx.x, where addresses that were hoisted out of the caller's loop would be spilled.
FL_DEVICE unsigned fresh_thread_index() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

// Waits for the whole block's copies. As a barrier, it also ends all earlier reads of shared memory.
FL_DEVICE void wait_for_copies() {
    wait_for_own_copies();
    __syncthreads();
}

// For a kernel with no static shared memory, where this starts on the 1024 bytes that wgmma's tiles need. Its
// address is made opaque, or the compiler would derive it from a slow special register at every use.
template <typename Shared>
FL_DEVICE Shared &shared_memory() {
    extern __shared__ __align__(1024) char aligned_shared_bytes[];
    return *static_cast<Shared *>(__cvta_shared_to_generic(uniform(shared_address(aligned_shared_bytes))));
}

// The sizes of an fl_heads.
struct Extent {
    int batch, rows, heads, dim;
};

// ---- Tiles ----

// A shared address from which others lie a constant away. Each row's 16-byte chunks are permuted by XOR with
// row % 8, so that eight rows of one column fall in different banks.
template <int COLS>
struct Cursor {
    uint32_t address;

    // `rows` is a multiple of 8. `cols` is too, and adds to the cursor's own column without a carry.
    FL_DEVICE uint32_t plus(int rows, int cols) const {
        return (address ^ cols % 64 * 2) + (rows * COLS + cols / 64 * 64) * 2;
    }
};

template <int ROWS, int COLS>
struct alignas(128) Tile {
    static_assert(COLS % 64 == 0, "the swizzle spans 128 bytes");
    static constexpr int CHUNKS = COLS / WIDE;
    uint16_t elements[ROWS * COLS];

    FL_DEVICE Cursor<COLS> at(unsigned row, unsigned col) const {
        return {shared_address(elements) + (row * COLS + (col ^ row % 8 * WIDE)) * 2};
    }

    FL_DEVICE void *pointer_to(unsigned row, unsigned col) {
        return __cvta_shared_to_generic(at(row, col).address);
    }

    // Calls visit(row, col, shared address, global address) on this thread's chunks of rows [first, first +
    // ROWS) of a matrix.
    template <int THREADS, typename Visit>
    FL_DEVICE void for_each_chunk(fl_rows matrix, int first, Visit visit) const {
        // The threads side by side on a row. Unless its chunks are a power of two, each takes several.
        constexpr int ACROSS = CHUNKS & -CHUNKS, STEP = THREADS / ACROSS;
        static_assert(THREADS % ACROSS == 0 && ROWS % STEP == 0, "a thread keeps its columns");
        const unsigned thread = fresh_thread_index();
        const int row = thread / ACROSS, col = thread % ACROSS * WIDE;
        uint16_t *global = (uint16_t *)matrix.data + (first + row) * matrix.stride + col;
        UNROLLED (i, ROWS / STEP) {
            UNROLLED (j, CHUNKS / ACROSS) {
                const int skipped = j * ACROSS * WIDE;
                visit(first + row + i * STEP, col + skipped,
                      at(row + i * STEP % 8, col).plus(i * STEP / 8 * 8, skipped), global + skipped);
            }
            global += STEP * matrix.stride;
        }
    }

    // Starts copying the rows that keep(row) accepts, as far as column `cols`. The rest becomes zero.
    template <int THREADS, typename Keep>
    FL_DEVICE void fetch(fl_rows matrix, int first, int cols, Keep keep) {
        for_each_chunk<THREADS>(matrix, first,
                                [&](int row, int col, uint32_t shared, const uint16_t *global) {
                                    copy_async(shared, global, col < cols && keep(row));
                                });
    }

    FL_DEVICE void zero_row(int row) {
#pragma unroll 1
        for (int chunk = 0; chunk < CHUNKS; chunk++) ((uint4 *)elements)[row * CHUNKS + chunk] = {};
    }

    // Writes out what lies within a [rows, cols] matrix. T matters only to `store`.
    template <int THREADS, typename T = half, typename Store = PlainStore>
    FL_DEVICE void flush(fl_rows matrix, int first, int rows, int cols, Store &&store = {}) const {
        for_each_chunk<THREADS>(matrix, first, [&](int row, int col, uint32_t shared, uint16_t *global) {
            if (row < rows && col < cols)
                store(*(Pack<T, WIDE> *)global, *(const Pack<T, WIDE> *)__cvta_shared_to_generic(shared));
        });
    }
};

// ---- A warp's matrices ----

// A 16 x 16 piece of an operand.
struct Fragment {
    uint32_t r[4];
};

// A [ROWS, COLS] matrix of sums, spread over a warp in 16 x 8 pieces. A thread holds every eighth row, from
// lane / 4, and two adjacent columns of every eight, from 2 (lane % 4).
template <int ROWS, int COLS, typename Sum = float>
struct Accumulator {
    static constexpr int OWN_ROWS = ROWS / 8, OWN_COLS = COLS / 4;
    Sum pieces[ROWS / 16][COLS / 8][4];

    FL_DEVICE Sum &operator()(int r, int c) { return pieces[r / 2][c / 2][r % 2 * 2 + c % 2]; }
    FL_DEVICE Sum operator()(int r, int c) const { return pieces[r / 2][c / 2][r % 2 * 2 + c % 2]; }
    static FL_DEVICE int row_of(int r) { return 8 * r + lane_index() / 4; }
    static FL_DEVICE int col_of(int c) { return c / 2 * 8 + c % 2 + lane_index() % 4 * 2; }

    // Sets to -inf what row r holds of columns [32 word, 32 word + 32), unless its bit in `seen` is set.
    FL_DEVICE void hide(int r, int word, unsigned seen) {
        seen >>= col_of(0);
        UNROLLED (c, 8)
            if (8 * word + c < OWN_COLS && !(seen & 1 << (c / 2 * 8 + c % 2)))
                (*this)(r, 8 * word + c) = -INFINITY;
    }

    FL_DEVICE void scale(float factor) {
        UNROLLED (r, OWN_ROWS) scale_row(r, factor);
    }

    FL_DEVICE void scale_row(int r, float factor) {
        UNROLLED (c, OWN_COLS) (*this)(r, c) *= factor;
    }

    // Rounds it into a tile. `col` is a multiple of COLS.
    template <typename T, int TILE_ROWS, int TILE_COLS>
    FL_DEVICE void store(Tile<TILE_ROWS, TILE_COLS> &tile, int row, int col) const {
        const auto cursor = tile.at(row + row_of(0), col + col_of(0));
        UNROLLED (r, OWN_ROWS)
            UNROLLED (j, COLS / 8)
                *(uint32_t *)__cvta_shared_to_generic(cursor.plus(8 * r, 8 * j)) =
                    pack_pair<T>((*this)(r, 2 * j), (*this)(r, 2 * j + 1));
    }
};

// Among the four lanes that share a row, word i of lane j becomes word j of lane i.
FL_DEVICE void trade_words(uint32_t (&words)[4], int lane) {
    UNROLLED (trade, 4) {
        const int bit = 1 << trade / 2, low = trade % 2 * (3 - bit);
        uint32_t &a = words[low], &b = words[low + bit];
        const uint32_t got = __shfl_xor_sync(ALL_LANES, lane & bit ? a : b, bit);
        a = lane & bit ? got : a, b = lane & bit ? b : got;
    }
}

// Rounds a thread's share of columns [32 j, 32 j + 32) of a row of a warp's accumulator. After trade_words,
// that is 16 adjacent bytes.
template <typename T, int COLS>
FL_DEVICE Pack<T, WIDE> own_words(const Accumulator<16, COLS> &x, int r, int j) {
    Pack<T, WIDE> own;
    UNROLLED (i, 4) own.words[i] = pack_pair<T>(x(r, 8 * j + 2 * i), x(r, 8 * j + 2 * i + 1));
    return own;
}

template <typename T, int COLS>
FL_DEVICE Pack<T, WIDE> adjacent_pack(const Accumulator<16, COLS> &x, int r, int j) {
    Pack<T, WIDE> own = own_words<T>(x, r, j);
    trade_words(own.words, lane_index());
    return own;
}

// Rounds a warp's accumulator into what lies at (row, col) of a [rows, cols] matrix.
template <typename T, int COLS, typename Store = PlainStore>
FL_DEVICE void store_rows(const Accumulator<16, COLS> &x, fl_rows matrix, int row, int col, int rows,
                          int cols, Store &&store = {}) {
    const int own_col = col + lane_index() % 4 * WIDE;
    UNROLLED (r, x.OWN_ROWS) {
        Pack<T, WIDE> *to = &pack_at<T, WIDE>(matrix, row + x.row_of(r), own_col);
        const int spare_cols = (unsigned)(row + x.row_of(r)) < rows ? cols - own_col : 0;
        UNROLLED (j, COLS / 32) {
            const Pack<T, WIDE> own = adjacent_pack<T>(x, r, j);
            if (32 * j < spare_cols) store(to[4 * j], own);
        }
    }
}

// The same for a float32 matrix, where the four lanes that share a row already fill a sector.
template <int ROWS, int COLS>
FL_DEVICE void store_floats(const Accumulator<ROWS, COLS> &x, fl_rows matrix, int row, int col, int rows,
                            int cols) {
    const int own_col = col + x.col_of(0);
    UNROLLED (r, x.OWN_ROWS) {
        float2 *to = (float2 *)((float *)matrix.data + (row + x.row_of(r)) * matrix.stride + own_col);
        const int spare_cols = row + x.row_of(r) < rows ? cols - own_col : 0;
        UNROLLED (j, COLS / 8)
            if (8 * j < spare_cols) to[4 * j] = {x(r, 2 * j), x(r, 2 * j + 1)};
    }
}

enum Side { LEFT, RIGHT };
enum Reduction { ALONG_ROWS, DOWN_COLUMNS }; // which way the summed index runs in the tile

// One side of a GEMM, read from a tile. `origin` is the warp's first row of the result for the left side,
// and its first column for the right: a multiple of the warp's share, which is a power of two.
template <Side SIDE, Reduction REDUCTION, int COLS>
struct TileOperand {
    Cursor<COLS> cursor;

    template <int ROWS>
    FL_DEVICE TileOperand(const Tile<ROWS, COLS> &tile, int origin) {
        // Each eight lanes address one 8 x 8 quarter, in the order that mma wants its registers.
        constexpr bool DOWN_FIRST = (SIDE == LEFT) == (REDUCTION == ALONG_ROWS);
        const int lane = lane_index(), second = lane / 8 % 2 * 8, third = lane / 16 * 8;
        const int row = lane % 8 + (DOWN_FIRST ? second : third), col = DOWN_FIRST ? third : second;
        cursor = REDUCTION == ALONG_ROWS ? tile.at(origin + row, col) : tile.at(row, origin + col);
    }

    // The same, `cols` further to the right. The columns that are then read must add to it without a carry.
    FL_DEVICE TileOperand shifted(int cols) const {
        TileOperand other = *this;
        other.cursor = {cursor.plus(0, cols)};
        return other;
    }

    FL_DEVICE Fragment operator()(int piece, int step) const {
        Fragment f;
        if constexpr (REDUCTION == ALONG_ROWS)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(f.r[0]), "=r"(f.r[1]), "=r"(f.r[2]), "=r"(f.r[3])
                         : "r"(cursor.plus(16 * piece, 16 * step)));
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(f.r[0]), "=r"(f.r[1]), "=r"(f.r[2]), "=r"(f.r[3])
                         : "r"(cursor.plus(16 * step, 16 * piece)));
        return f;
    }
};

template <Side SIDE, Reduction REDUCTION, int ROWS, int COLS>
FL_DEVICE auto operand(const Tile<ROWS, COLS> &tile, int origin) {
    return TileOperand<SIDE, REDUCTION, COLS>(tile, origin);
}

// An accumulator as a left side: its layout is already that of a fragment, so rounding needs no shuffle.
template <typename T, int ROWS, int COLS>
FL_DEVICE auto left_operand(const Accumulator<ROWS, COLS> &x) {
    return [&x](int piece, int step) {
        Fragment f;
        UNROLLED (i, 4) {
            const float *pair = &x.pieces[piece][2 * step + i / 2][i % 2 * 2];
            f.r[i] = pack_pair<T>(pair[0], pair[1]);
        }
        return f;
    };
}

// A left side in registers: a warp's [16, COLS], rounded to 16 bits.
template <int COLS>
struct Rounded {
    Fragment fragments[COLS / 16];

    template <typename T>
    FL_DEVICE void assign(const Accumulator<16, COLS> &x) {
        UNROLLED (step, COLS / 16) fragments[step] = left_operand<T>(x)(0, step);
    }

    // The accumulator's elements (r, 2 j) and (r, 2 j + 1).
    FL_DEVICE uint32_t &pair(int r, int j) { return fragments[j / 2].r[j % 2 * 2 + r]; }

    // Of the accumulator's element (r, c).
    FL_DEVICE void zero(int r, int c) { pair(r, c / 2) &= c % 2 ? 0xffff : 0xffff0000; }
};

#define FL_MMA(type)                                                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                       \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                     \
        : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1))

template <typename T>
FL_DEVICE void mma(float (&c)[4], Fragment a, uint32_t b0, uint32_t b1) {
    if constexpr (std::is_same_v<T, half>)
        FL_MMA("f16");
    else
        FL_MMA("bf16");
}

// Two int8 levels take the place of each 16-bit element.
template <typename T>
FL_DEVICE void mma(int (&c)[4], Fragment a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1));
}

// c += left right, summing over DEPTH.
template <typename T, int DEPTH, int ROWS, int COLS, typename Sum, typename Left, typename Right>
FL_DEVICE void multiply_add(Accumulator<ROWS, COLS, Sum> &c, Left left, Right right) {
    UNROLLED (step, DEPTH / 16) {
        Fragment a[ROWS / 16];
        UNROLLED (i, ROWS / 16) a[i] = left(i, step);
        UNROLLED (j, COLS / 16) {
            const Fragment b = right(j, step);
            UNROLLED (i, ROWS / 16) {
                mma<T>(c.pieces[i][2 * j], a[i], b.r[0], b.r[1]);
                mma<T>(c.pieces[i][2 * j + 1], a[i], b.r[2], b.r[3]);
            }
        }
    }
}

} // namespace fl
