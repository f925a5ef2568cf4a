// matvec.cu for 4-bit weights in blocks of 64, and up to four rows of x.
//
// Decoding is the limit, so each byte takes two instructions: one for its address in a table of all 256 pairs
// of values, and one to load the pair, which is then a register of the tensor cores' left side. Each lane has
// its own copy of the table, in its own bank.
//
// Lookups keep shared memory busy, so the codes go from L2 to registers. A warp takes an item, 16 rows of 256
// codes, while it loads the next. ptxas puts all such loads on one scoreboard, so a deeper pipeline would
// wait for its newest load. Prefetching into L2 hides memory's latency instead, and keeps memory busy between
// kernels.
//
// Scales multiply the sums. A row's four lanes load 16 bytes each, twice, and so an mma adds codes of two
// blocks. Its spare columns tell them apart: columns 2 b and 2 b + 1 are two rows of x for block b, with
// zeros against the other's codes. Lane b of the four holds those columns, and so needs only that block's
// scale.
#include <stdlib.h>

#include "cuda/decode/resident.cuh"
#include "cuda/packed.cuh"

namespace fl {
namespace {

using namespace resident;

constexpr int BLOCK = 64, ITEM_COLS = 4 * BLOCK, ITEM_ROW_BYTES = ITEM_COLS / 2;
constexpr int MAX_ROWS_OF_X = 4;
constexpr int MAX_TILES = 16; // of a block

// Where a strip's first row lies.
struct alignas(16) Source {
    const uint8_t *codes;
    const uint32_t *scales; // these two count from block 0
    const float *group_scales;
    unsigned block, part;
};

// The sums follow, as [tiles][WARPS][ROWS][2 * STRIP], and then x.
struct Shared {
    uint32_t pairs[256][32];
    Source sources[MAX_TILES][2];
    uint4 zeros[4];                               // in place of x
    float scale_tables[4][256], scale_offsets[4]; // of each part
    Partials partials;
};

__host__ __device__ constexpr int sum_count(int tiles, int rows) { return tiles * WARPS * rows * 2 * STRIP; }

FL_DEVICE bool has_nested_scales(const fl_matvec_problem &p) { return p.parts[0].packed.scale_table; }

// Eight threads for each strip, which also ask L2 for its scales.
FL_DEVICE void find_sources(const fl_matvec_problem &p, int tiles, Shared &shared) {
    static_assert(THREADS == MAX_TILES * 2 * 8);
    const int tile = threadIdx.x / 16, half = threadIdx.x / 8 % 2, blocks = (unsigned)p.width / BLOCK;
    if (tile >= tiles) return;
    const Strip strip = strip_of(p, blockIdx.x + tile * gridDim.x, half);
    const fl_packed &w = p.parts[strip.part].packed;
    // A strip past the end repeats the last, and its sums are not used.
    const unsigned block =
        ((int)w.first_row + min(strip.first, (int)p.parts[strip.part].outputs - STRIP)) * blocks;
    // Plain scales stand in for the groups' too, so that the loads of an item need no branch.
    const auto *scales = (const uint32_t *)w.scales.data;
    const float *groups = has_nested_scales(p) ? w.group_scales : (const float *)scales;
    shared.sources[tile][half] = {w.codes + (size_t)block * (BLOCK / 2), scales, groups, block,
                                  (unsigned)strip.part};
    const int bytes = has_nested_scales(p) ? 1 : 4;
#pragma unroll 1
    for (int byte = threadIdx.x % 8 * 32; byte < STRIP * blocks * bytes; byte += 8 * 32)
        prefetch_to_l2((const char *)scales + (size_t)block * bytes + byte);
    prefetch_to_l2(groups + (block + threadIdx.x % 8 * blocks) / FL_SCALE_GROUP);
}

template <typename T>
FL_DEVICE void fill_tables(const fl_matvec_problem &p, Shared &shared) {
    static_assert(THREADS == 256, "a thread fills one entry");
    const float *values = fl_code_values(&p.parts[0].packed);
    const uint32_t pair = pack_pair<T>(values[threadIdx.x / 16], values[threadIdx.x % 16]);
    UNROLLED (i, 8) ((uint4 *)shared.pairs[threadIdx.x])[(threadIdx.x + i) % 8] = {pair, pair, pair, pair};
    if (threadIdx.x < 4) shared.zeros[threadIdx.x] = {};
#pragma unroll 1
    for (int part = 0; has_nested_scales(p) && part < p.part_count; part++) {
        const fl_packed &w = p.parts[part].packed;
        copy_word_async(&shared.scale_tables[part][threadIdx.x], w.scale_table + threadIdx.x, 4);
        if (threadIdx.x == 0) copy_word_async(&shared.scale_offsets[part], w.scale_offset, 4);
    }
}

// A lane's share of an item, for each strip.
struct Item {
    Pack<half, WIDE> codes[2][2];
    StoredScale scales[2]; // if nested, a word with the bytes of all four blocks
    unsigned parts[2];
};

// The block's items, numbered along each tile in turn.
struct Items {
    const fl_matvec_problem &p;
    const Shared &shared;
    const unsigned across, inverse = (1u << 31) / across, count;

    FL_DEVICE Items(const fl_matvec_problem &p, const Shared &shared, int tiles)
        : p(p), shared(shared), across((unsigned)p.width / ITEM_COLS), count(tiles * across) {}

    FL_DEVICE unsigned tile_of(unsigned n) const { return __umulhi(2 * n + 1, inverse); }
    FL_DEVICE unsigned place_of(unsigned n) const { return n - tile_of(n) * across; }

    FL_DEVICE void prefetch(unsigned n, int mode) const {
        if (n >= count) return;
        const unsigned lane = lane_index();
        const uint8_t *codes = shared.sources[tile_of(n)][lane / 8 % 2].codes;
        const uint8_t *line = codes + (lane % 8 * across + place_of(n)) * ITEM_ROW_BYTES;
        if (mode == 0 && lane < 16) prefetch_to_l2(line);
        if (mode == 1) prefetch_to_l2(line + lane / 16 * 64);
#if __CUDA_ARCH__ >= 900
        if (mode == 2 && lane % 8 == 0 && lane < 16)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], 1024;" ::"l"(codes + place_of(n) * 1024));
#endif
        if (mode == 3) prefetch_to_l2(line + lane / 16 * 64), prefetch_to_l2(line + lane / 16 * 64 + 32);
    }

    // Past the end it loads the last again.
    FL_DEVICE Item load(unsigned n) const {
        n = min(n, count - 1);
        const unsigned t = lane_index() % 4, line = lane_index() / 4 * across + place_of(n);
        Item item;
        UNROLLED (strip, 2) {
            const Source source = shared.sources[tile_of(n)][strip];
            const auto *codes = (const Pack<half, WIDE> *)(source.codes + line * ITEM_ROW_BYTES) + t;
            UNROLLED (i, 2) item.codes[strip][i] = load_streaming(codes + 4 * i, true);
            const unsigned block = source.block + 4 * line + t;
            item.parts[strip] = source.part;
            item.scales[strip] = {__ldg(source.scales + (block >> 2 * has_nested_scales(p))),
                                  __ldg(source.group_scales + block / FL_SCALE_GROUP)};
        }
        return item;
    }
};

// A warp's sums for one tile.
template <typename T, int ROWS>
struct Sums {
    static constexpr int PAIRS = ROWS / 2;
    float own[PAIRS][4] = {};

    // `x` is at the item's first column.
    FL_DEVICE void add(const fl_matvec_problem &p, const Shared &shared, const Item &item,
                       const uint16_t *x) {
        const uint32_t table = shared_address(&shared.pairs[0][lane_index()]);
        const int column = lane_index() / 4, t = lane_index() % 4; // of the right side
        const uint16_t *own_x[PAIRS];
        UNROLLED (pair, PAIRS) {
            const int row = 2 * pair + column % 2,
                      offset = row * x_stride(p) + column / 4 * 2 * BLOCK + t * 32;
            own_x[pair] =
                (column / 2 % 2 == t / 2) & (row < (int)p.rows) ? x + offset : (const uint16_t *)shared.zeros;
        }
        float scales[2];
        UNROLLED (strip, 2) {
            const auto [bits, group_scale] = item.scales[strip];
            const unsigned part = item.parts[strip];
            const float nested = fl_nested_scale(shared.scale_tables[part][bits >> 8 * t & 255], group_scale,
                                                 shared.scale_offsets[part]);
            scales[strip] = has_nested_scales(p) ? nested : __uint_as_float(bits);
        }
        float products[2][PAIRS][4] = {}; // of each load
        UNROLLED (word, 4) {
            Pack<T, WIDE> right[PAIRS];
            UNROLLED (pair, PAIRS) right[pair] = ((const Pack<T, WIDE> *)own_x[pair])[word];
            UNROLLED (step, 2)
                UNROLLED (load, 2) {
                    Fragment left;
                    UNROLLED (i, 4) { // dp4a picks a byte, multiplies it by 128 and adds, all in one
                        const uint32_t address = __dp4a(item.codes[i % 2][load].words[word],
                                                        128u << 8 * (2 * step + i / 2), table);
                        left.r[i] = *(const uint32_t *)__cvta_shared_to_generic(address);
                    }
                    UNROLLED (pair, PAIRS)
                        mma<T>(products[load][pair], left, right[pair].words[2 * step],
                               right[pair].words[2 * step + 1]);
                }
        }
        UNROLLED (pair, PAIRS)
            UNROLLED (i, 4)
                own[pair][i] += scales[i / 2] * (t < 2 ? products[0][pair][i] : products[1][pair][i]);
    }

    // Adds up a row's four lanes, each of which ends with one of the four sums, and starts again.
    FL_DEVICE void flush(float *of_tile) {
        const int t = lane_index() % 4;
        const auto trade = [&](int bit, float low, float high) {
            return (t & bit ? high : low) + __shfl_xor_sync(ALL_LANES, t & bit ? low : high, bit);
        };
        UNROLLED (pair, PAIRS) {
            float (&sums)[4] = own[pair];
            const int row = threadIdx.x / 32 * ROWS + 2 * pair + t % 2;
            const float even = trade(2, sums[0], sums[2]), odd = trade(2, sums[1], sums[3]);
            of_tile[(2 * row + t / 2) * STRIP + lane_index() / 4] = trade(1, even, odd);
            UNROLLED (i, 4) sums[i] = 0;
        }
    }
};

template <typename T, int ROWS, int REG, int mode>
__global__ void __launch_bounds__(THREADS, REG)
    four_bit_matvec_kernel(const __grid_constant__ fl_matvec_problem p,
                           const __grid_constant__ Adapters adapters, int all_tiles, int ahead, int lead) {
    extern __shared__ __align__(128) char shared_bytes[];
    Shared &shared = *reinterpret_cast<Shared *>(shared_bytes);
    const int tiles = (all_tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
    float *all_sums = reinterpret_cast<float *>(&shared + 1);
    uint16_t *x = reinterpret_cast<uint16_t *>(all_sums + sum_count(tiles, ROWS));

    find_sources(p, tiles, shared);
    __syncthreads();
    const Items items(p, shared, tiles);
    unsigned n = warp_index();
#pragma unroll 1
    for (int round = 1; round <= ahead; round++) items.prefetch(n + round * WARPS, mode);
    fetch_gains<true, 0>(p, x);
    fill_tables<T>(p, shared);
    for (int i = threadIdx.x; i < sum_count(tiles, ROWS); i += THREADS)
        all_sums[i] = 0; // a warp may skip a tile
    Item next = items.load(n);
    if (items.count <= lead * WARPS) admit_next_kernel();

    wait_for_previous_kernel();
    // Sixteen threads finish each row of each tile.
    const auto result_of = [&](int place) {
        return Result<T>(p, blockIdx.x + place / ROWS * gridDim.x,
                         place < tiles * ROWS ? place % ROWS : ROWS);
    };
    int place = threadIdx.x / (2 * STRIP);
    Result<T> result = result_of(place);
    prepare_x<T, true, 0>(p, x, shared.partials);
    if (p.gain.data || p.tail.residual.data) __syncthreads();

    Sums<T, ROWS> sums;
#pragma unroll 1
    for (; n < items.count; n += WARPS) {
        const Item item = next;
        next = items.load(n + WARPS);
        if (ahead) items.prefetch(n + (ahead + 1) * WARPS, mode);
        if (n + lead * WARPS >= items.count) admit_next_kernel();
        sums.add(p, shared, item, x + items.place_of(n) * ITEM_COLS);
        if (items.tile_of(n + WARPS) != items.tile_of(n))
            sums.flush(all_sums + sum_count(items.tile_of(n), ROWS));
    }
    __syncthreads();

    if (REG == 3) result = result_of(place = fresh_thread_index() / (2 * STRIP));
    while (place < tiles * ROWS) {
        float y = result.bias;
        if (result.exists) {
            const float *own =
                all_sums + sum_count(place / ROWS, ROWS) + result.row * 2 * STRIP + result.index;
            UNROLLED (warp, WARPS) y += own[warp * ROWS * 2 * STRIP];
            y += adapters.term(p, result.part, result.row, result.output);
        }
        result.finish(p, y);
        place += THREADS / (2 * STRIP);
        if (place < tiles * ROWS) result = result_of(place);
    }
}

int64_t shared_bytes_for(const fl_matvec_problem &p, int64_t tiles) {
    return sizeof(Shared) + sum_count((int)tiles, (int)fl_round_up(p.rows, 2)) * sizeof(float) + x_bytes(p);
}

int tuned(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

} // namespace

bool suits_four_bit_matvec(const fl_call *call, const fl_matvec_problem &p) {
    bool suits = is_packed(p) && p.rows <= MAX_ROWS_OF_X && p.width % ITEM_COLS == 0;
    for (const fl_weights *part = p.parts; suits && part < p.parts + p.part_count; part++) {
        const fl_packed &w = part->packed;
        suits = fl_is_4bit(&w) && 1 << w.col_shift == BLOCK && has_whole_runs(w, BLOCK) &&
                part->outputs % STRIP == 0 && !w.scale_table == !p.parts[0].packed.scale_table &&
                fl_block_index(&w, part->outputs, 0) <= INT32_MAX;
    }
    return suits && shared_bytes_for(p, MAX_TILES) + STATIC_SHARED_BYTES <= gpu_of(call).shared_bytes;
}

fl_status four_bit_matvec(const fl_call *call, const fl_matvec_problem &p, const Adapters &adapters) {
    // The fewest blocks that finish in the fewest rounds.
    const int64_t tiles = tile_count(p), places = gpu_of(call).sm_count * tuned(p.activates     ? "T_BG"
                                                                                : p.addend.data ? "T_BO"
                                                                                                : "T_B",
                                                                                1);
    const int64_t each = fl_ceil_div(tiles, places * fl_ceil_div(tiles, places * MAX_TILES));
    const Grid grid = {fl_ceil_div(tiles, each), dim3(THREADS),
                       (int)fl_max(shared_bytes_for(p, each), tuned("T_KB", 49) << 10), EARLY};
    return with_half_type(p.x.dtype, [&](auto type) {
        using T = decltype(type);
        using B = nv_bfloat16;
        decltype(&four_bit_matvec_kernel<B, 2, 2, 0>) all[2][4] = {
            {four_bit_matvec_kernel<B, 2, 2, 0>, four_bit_matvec_kernel<B, 2, 2, 1>,
             four_bit_matvec_kernel<B, 2, 2, 2>, four_bit_matvec_kernel<B, 2, 2, 3>},
            {four_bit_matvec_kernel<B, 2, 3, 0>, four_bit_matvec_kernel<B, 2, 3, 1>,
             four_bit_matvec_kernel<B, 2, 3, 2>, four_bit_matvec_kernel<B, 2, 3, 3>}};
        return launch(call,
                      p.rows > 2                ? four_bit_matvec_kernel<T, 4, 2, 1>
                      : p.x.dtype == FL_FLOAT16 ? four_bit_matvec_kernel<T, 2, 2, 1>
                                                : all[tuned("T_REG", 2) - 2][tuned("T_MODE", 1)],
                      grid, p, adapters, (int)tiles,
                      tuned(p.activates     ? "T_AG"
                            : p.addend.data ? "T_AO"
                                            : "T_A",
                            6),
                      tuned("T_LEAD", 6));
    });
}

} // namespace fl
