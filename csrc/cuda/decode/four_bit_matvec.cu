// matvec.cu for 4-bit weights in blocks of 64, and one or two rows of x.
//
// The work is cut into items of 16 rows by 256 codes, and each warp takes a stretch of them. Lookups keep
// shared memory busy, so the codes go from L2 straight to registers, in whole lines, while the warp decodes
// the previous ones. On an H200 it is slower to load two items ahead, to prefetch into L2, to stage codes in
// shared memory, or to leave room on the SM for the next kernel, whose blocks then land unevenly.
//
// A line has four blocks of one row of weights. Its halves become two rows of the mma's left side, each with
// codes of two blocks. The spare columns of the right side tell all four apart: columns 2 b and 2 b + 1 are
// the rows of x for block b, with zeros against the other block's codes. Of every four lanes, lane b holds
// the sums of those columns. They are of use if its row is the half that has block b. An item's two mmas take
// the halves in opposite orders, so every lane has use for one of them.
#include "cuda/decode/byte_table.cuh"
#include "cuda/decode/resident.cuh"

namespace fl {
namespace {

using namespace resident;

constexpr int WARPS = 16, THREADS = 32 * WARPS, ROWS = 2;
constexpr int ITEM_COLS = 4 * SCALE_RUN;
constexpr int MAX_TILES = THREADS / (2 * STRIP); // of a block: a thread finishes one output

// x follows.
template <typename T>
struct Shared {
    ByteTable<T, FourBits> table;
    float sums[MAX_TILES + WARPS][ROWS][2 * STRIP]; // at the tile's number plus the warp's
    uint4 zeros[4];                                 // in place of x
    float scale_tables[4][256], scale_offsets[4];   // of each part
    Partials<WARPS> partials;
};

FL_DEVICE bool has_nested_scales(const fl_matvec_problem &p) { return p.parts[0].packed.scale_table; }

// The lane's block of a line, the mma in which it gets that block's sums, and their row of each strip.
FL_DEVICE int own_block() { return lane_index() % 4; }
FL_DEVICE int own_mma() { return (lane_index() / 2 ^ lane_index() / 4) % 2; }
FL_DEVICE int own_row() { return 4 * own_mma() + lane_index() / 8; }

template <typename T>
FL_DEVICE void fetch_scale_tables(const fl_matvec_problem &p, Shared<T> &shared) {
    const int part = threadIdx.x / 128, entry = threadIdx.x % 128;
    static_assert(THREADS == 4 * 128);
    if (!has_nested_scales(p) || part >= p.part_count) return;
    const fl_packed &w = p.parts[part].packed;
    UNROLLED (i, 2)
        copy_word_async(&shared.scale_tables[part][entry + 128 * i], w.scale_table + entry + 128 * i, 4);
    if (entry == 0) copy_word_async(&shared.scale_offsets[part], w.scale_offset, 4);
}

// They are read once, and the next line soon.
FL_DEVICE uint4 load_weights(const uint8_t *from) {
    uint4 x;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(from));
    return x;
}

// A lane's share of one strip of an item.
struct Share {
    uint4 codes[2]; // for each mma
    uint32_t scale; // if nested, a word with the bytes of all four blocks
    float group_scale;
    int part;

    template <typename T>
    FL_DEVICE float decode_scale(const fl_matvec_problem &p, const Shared<T> &shared) const {
        if (!has_nested_scales(p)) return __uint_as_float(scale);
        const float value = shared.scale_tables[part][scale >> 8 * own_block() & 255];
        return fl_nested_scale(value, group_scale, shared.scale_offsets[part]);
    }
};

struct Item {
    Share strips[2];
};

// The block's items lie along each of its tiles in turn.
struct Position {
    int tile, col;

    // Whether it has come to a new tile.
    FL_DEVICE bool advance(const fl_matvec_problem &p) {
        col += ITEM_COLS;
        if (col == (int)p.width) col = 0, tile++;
        return col == 0;
    }
};

// Loads a warp's items in order.
class Reader {
    const fl_matvec_problem &p;
    Position at;
    int left;
    struct {
        const uint8_t *codes;   // of the first mma
        const uint32_t *scales; // these two count from block 0
        const float *group_scales;
        unsigned block;
        int part;
    } strips[2];

    FL_DEVICE void seek() {
        const unsigned blocks = (unsigned)p.width / SCALE_RUN;
        UNROLLED (half, 2) {
            const Strip strip = strip_of(p, blockIdx.x + at.tile * gridDim.x, half);
            const fl_weights &part = p.parts[strip.part];
            const fl_packed &w = part.packed;
            // A strip past the end repeats the last, and its sums are not used.
            const int row = (int)w.first_row + min(strip.first, (int)part.outputs - STRIP);
            const unsigned first = row * blocks + at.col / SCALE_RUN;
            const size_t line = first + lane_index() / 8 * blocks;
            // Plain scales stand in for the groups' too, so that the loads need no branch.
            strips[half] = {w.codes + line * (SCALE_RUN / 2) + lane_index() % 8 * 16,
                            (uint32_t *)w.scales.data,
                            has_nested_scales(p) ? w.group_scales : (float *)w.scales.data,
                            first + own_row() * blocks + own_block(), strip.part};
        }
    }

  public:
    FL_DEVICE Reader(const fl_matvec_problem &p, Position first, int count) : p(p), at(first), left(count) {
        seek();
    }

    // Does nothing past the end.
    FL_DEVICE void load(Item &item) {
        if (left <= 0) return;
        // The second mma's codes lie four rows on, in the other half of the line.
        const int second = 4 * (int)p.width / 2 + (lane_index() & 4 ? -64 : 64);
        UNROLLED (half, 2) {
            auto &strip = strips[half];
            item.strips[half] = {{load_weights(strip.codes), load_weights(strip.codes + second)},
                                 __ldg(strip.scales + (strip.block >> 2 * has_nested_scales(p))),
                                 __ldg(strip.group_scales + strip.block / FL_SCALE_GROUP),
                                 strip.part};
            strip.codes += ITEM_COLS / 2, strip.block += 4;
        }
        if (--left && at.advance(p)) seek();
    }
};

// A warp's sums for one tile.
template <typename T>
struct Sums {
    float own[4] = {};

    // `x` is at the item's first column.
    FL_DEVICE void add(const fl_matvec_problem &p, const Shared<T> &shared, const Item &item,
                       const uint16_t *x) {
        const int column = lane_index() / 4, row = column % 2, t = lane_index() % 4; // of the right side
        const bool meets = (column / 2 % 2 == t / 2) & (row < (int)p.rows);
        const uint4 *own_x =
            meets ? (const uint4 *)(x + row * x_stride(p) + column / 4 * 2 * SCALE_RUN + t * 32)
                  : shared.zeros;
        const Share &upper = item.strips[0], &lower = item.strips[1];
        const float scales[2] = {upper.decode_scale(p, shared), lower.decode_scale(p, shared)};
        float products[2][4] = {};
        UNROLLED (word, 4) {
            const uint4 right = own_x[word];
            UNROLLED (step, 2)
                UNROLLED (i, 2)
                    mma<T>(products[i],
                           shared.table.fragment(&upper.codes[i].x, &lower.codes[i].x, 2 * word + step),
                           step ? right.z : right.x, step ? right.w : right.y);
        }
        UNROLLED (i, 4) own[i] += scales[i / 2] * (own_mma() ? products[1][i] : products[0][i]);
    }

    // Adds up a row's four lanes, each of which ends with one of the four sums, and starts again.
    FL_DEVICE void flush(float (&to)[ROWS][2 * STRIP]) {
        const int t = own_block();
        const auto trade = [&](int bit, int partner, float low, float high) {
            return (t & bit ? high : low) + __shfl_xor_sync(ALL_LANES, t & bit ? low : high, partner);
        };
        const float even = trade(2, 6, own[0], own[2]), odd = trade(2, 6, own[1], own[3]);
        to[t % 2][t / 2 * STRIP + own_row()] = trade(1, 1, even, odd);
        UNROLLED (i, 4) own[i] = 0;
    }
};

// A warp takes `each` items, of which a tile has `across`.
template <typename T>
__global__ void __launch_bounds__(THREADS, 1)
    four_bit_matvec_kernel(const __grid_constant__ fl_matvec_problem p,
                           const __grid_constant__ Adapters adapters, unsigned all_tiles, unsigned each) {
    extern __shared__ __align__(128) char shared_bytes[];
    Shared<T> &shared = *reinterpret_cast<Shared<T> *>(shared_bytes);
    uint16_t *x = reinterpret_cast<uint16_t *>(&shared + 1);
    fetch_gains<WARPS, true, 0>(p, x);
    fetch_scale_tables(p, shared);
    const unsigned tiles = (all_tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
    const unsigned across = (unsigned)p.width / ITEM_COLS, first = warp_index() * each;
    int left = min((int)each, int(tiles * across - first));
    Position at = {int(first / across), int(first % across * ITEM_COLS)};
    Reader reader(p, at, left);
    Item next;
    reader.load(next);

    // A block fills its SM, so the previous kernel is over by about now. The rest hides the wait for x.
    follow_previous_kernel();
    fetch_x<WARPS, 0>(p, x);
    if (threadIdx.x < 4) shared.zeros[threadIdx.x] = {};
    shared.table.fill(p.parts[0].packed);
    const unsigned tile = threadIdx.x / (2 * STRIP); // that this thread helps to finish
    const Output output(p, blockIdx.x + tile * gridDim.x, threadIdx.x % (2 * STRIP));
    const T bias = output.bias<T>(p), addends[ROWS] = {output.addend<T>(p, 0), output.addend<T>(p, 1)};
    if (output.exists) adapters.prefetch(p, output.part, output.row_of_part);
    prepare_x<T, true, 0>(p, x, shared.partials);
    if (p.gain.data || p.tail.residual.data) __syncthreads();

    Sums<T> sums;
#pragma unroll 1
    while (left > 0) {
        const Item item = next;
        reader.load(next);
        sums.add(p, shared, item, x + at.col);
        auto &slot = shared.sums[at.tile + threadIdx.x / 32];
        if (at.advance(p) | !--left) sums.flush(slot);
    }
    const unsigned first_warp = tile * across / each, last_warp = ((tile + 1) * across - 1) / each;
    Vec<ROWS> y = output.exists ? adapters.terms<ROWS>(p, output.part, 0, output.row_of_part) : Vec<ROWS>{};
    __syncthreads();
    if (warp_index() * 32 / (2 * STRIP) >= tiles) return;

#pragma unroll 1
    for (unsigned warp = first_warp; output.exists && warp <= last_warp; warp++)
        UNROLLED (row, ROWS) y[row] += shared.sums[tile + warp][row][output.index];
#pragma unroll 1
    for (int row = 0; row < (int)p.rows; row++)
        output.finish(p, row, (row ? y[1] : y[0]) + float(bias), row ? addends[1] : addends[0]);
}

int64_t shared_bytes_for(const fl_matvec_problem &p) { return sizeof(Shared<half>) + x_bytes(p); }

} // namespace

bool suits_four_bit_matvec(const fl_call *call, const fl_matvec_problem &p) {
    bool suits = is_packed(p) && p.rows <= ROWS && p.width % ITEM_COLS == 0;
    for (const fl_weights *part = p.parts; suits && part < p.parts + p.part_count; part++) {
        const fl_packed &w = part->packed;
        suits = fl_is_4bit(&w) && 1 << w.col_shift == SCALE_RUN && has_whole_runs(w, SCALE_RUN) &&
                part->outputs % STRIP == 0 && !w.scale_table == !p.parts[0].packed.scale_table &&
                fl_block_index(&w, part->outputs, 0) <= INT32_MAX;
    }
    return suits && shared_bytes_for(p) + STATIC_SHARED_BYTES <= gpu_of(call).shared_bytes;
}

fl_status four_bit_matvec(const fl_call *call, const fl_matvec_problem &p, const Adapters &adapters) {
    // The fewest blocks that finish in the fewest rounds.
    const int64_t tiles = tile_count(p), places = gpu_of(call).sm_count;
    const int64_t each = fl_ceil_div(tiles, places * fl_ceil_div(tiles, places * MAX_TILES));
    Grid grid = {fl_ceil_div(tiles, each), dim3(THREADS), (int)shared_bytes_for(p), EARLY};
    grid.needs_l1 = true; // for the codes in flight: with the least L1, an H200 takes 14% longer
    return with_half_type(p.x.dtype, [&](auto type) {
        return launch(call, four_bit_matvec_kernel<decltype(type)>, grid, p, adapters, (unsigned)tiles,
                      (unsigned)fl_ceil_div(each * p.width / ITEM_COLS, WARPS));
    });
}

} // namespace fl
