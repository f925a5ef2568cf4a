// Makes what a chunk needs and no state affects: the gates, H and P. rule.cuh has the formulas.
//
// A warp takes one chunk of one value head, and holds a triangle as ten blocks of 16 x 16. H's diagonal
// blocks are found by substitution, and the others from them. A series in G would be faster, but its terms
// reach 1e16 when keys repeat.
#include "cuda/delta/gates.cuh"

namespace fl::delta {
namespace {

constexpr int BANDS = CHUNK / 16, WARPS = 2;

template <typename Part>
struct Triangle {
    Part parts[BANDS * (BANDS + 1) / 2];
    FL_DEVICE Part &operator()(int i, int j) { return parts[i * (i + 1) / 2 + j]; }
};

struct Shared {
    alignas(
        16) float diagonal[BANDS][16][16 + 4]; // G's blocks, then H's; the padding spreads columns over banks
    Decays decays;
    Norms norms;
};

// ---- Products with the keys ----

__device__ const uint4 ZEROS = {};

// A thread's share of 32 channels of a chunk. The order of a sum is free, so packs serve as they lie in
// memory. Rows past the end repeat the last, which their beta of zero makes harmless.
template <typename T>
struct Channels {
    Pack<T, WIDE> packs[2 * BANDS];

    FL_DEVICE Channels(fl_rows x, int first, int rows, int cols) {
        const int col = first + lane_index() % 4 * WIDE;
        const void *column = col < cols ? address_of(x, 0, col) : (const void *)&ZEROS;
        UNROLLED (i, 2 * BANDS) {
            const uint4 words = __ldg(
                (const uint4 *)strided(column, min(Block::row_of(i), rows - 1), col < cols ? x.stride : 0));
            packs[i] = {{words.x, words.y, words.z, words.w}};
        }
    }

    FL_DEVICE auto left(int band) const {
        return [this, band](int, int step) {
            const uint32_t *upper = packs[2 * band].words + 2 * step,
                           *lower = packs[2 * band + 1].words + 2 * step;
            return Fragment{upper[0], lower[0], upper[1], lower[1]};
        };
    }

    FL_DEVICE auto right(int band) const {
        return [rows = left(band)](int, int step) { return as_transposed(rows(0, step)); };
    }
};

// X K^T, for X = Q or K. Also notes the norms of X.
template <typename T, bool IS_K>
FL_DEVICE void multiply_by_keys(Triangle<Block> &products, const fl_delta_problem &p, const Chunk &chunk,
                                int key_head, Shared &shared) {
    float squares[2 * BANDS] = {};
    products = {};
#pragma unroll 2
    for (int first = 0; first < KEYS; first += 32) {
        const Channels<T> k(part_of(p.k, chunk, key_head), first, chunk.rows, p.key_dim);
        const Channels<T> x =
            IS_K ? k : Channels<T>(part_of(p.q, chunk, key_head), first, chunk.rows, p.key_dim);
        UNROLLED (i, BANDS) {
            UNROLLED (j, BANDS)
                if (j <= i) multiply_add<T, 32>(products(i, j), x.left(i), k.right(j));
            if constexpr (!IS_K) {
                Block own{};
                multiply_add<T, 32>(own, x.left(i), x.right(i));
                UNROLLED (r, 2) squares[2 * i + r] += on_diagonal(own, r);
            }
        }
    }
    if (has_diagonal())
        UNROLLED (i, 2 * BANDS) {
            const float sum = IS_K ? on_diagonal(products(i / 2, i / 2), i % 2) : squares[i];
            (IS_K ? shared.norms.k : shared.norms.q)[Block::row_of(i)] =
                p.l2_norm ? rsqrtf(sum + FL_L2_EPS) : 1;
        }
    __syncwarp();
}

// Turns the products into G, or into P.
template <bool IS_K>
FL_DEVICE void decay(Triangle<Block> &x, float scale, const Shared &shared) {
    UNROLLED (i, BANDS)
        UNROLLED (r, 2) {
            const int row = Block::row_of(2 * i + r);
            const DecayRow decays(shared.decays, row);
            const float factor = IS_K ? shared.norms.k[row] : scale * shared.norms.q[row];
            UNROLLED (c, Square::OWN_COLS) {
                if (c / 4 > i) continue;
                const int offset = DecayRow::offset_of(c), piece = c / 2, own_piece = 2 * i + r;
                const bool is_one = !IS_K && piece == own_piece && decays.is_diagonal(offset);
                float &element = x(i, c / 4)(r, c % 4);
                element *= factor * (shared.norms.k + Square::col_of(0))[offset];
                element = piece > own_piece ? 0 : is_one ? element : element * decays.below(offset);
            }
        }
}

// ---- Solving ----

// A block as the sum of two in 16 bits, each laid out as a left side.
template <typename T>
struct Split {
    Fragment high, low;

    Split() = default;
    FL_DEVICE explicit Split(const Block &x) : high(left_operand<T>(x)(0, 0)) {
        UNROLLED (i, 4) {
            const float2 kept = unpack_pair<T>(high.r[i]);
            low.r[i] = pack_pair<T>(x(i % 2, i / 2 * 2) - kept.x, x(i % 2, i / 2 * 2 + 1) - kept.y);
        }
    }
};

// c += a b^T in three terms, since these sums cancel when keys repeat.
template <typename T>
FL_DEVICE void add_product(Block &c, const Split<T> &a, const Split<T> &b) {
    const auto add = [&](Fragment left, Fragment right) {
        multiply_add<T, 16>(
            c, [&](int, int) { return left; }, [&](int, int) { return as_transposed(right); });
    };
    add(a.low, b.high), add(a.high, b.low), add(a.high, b.high);
}

FL_DEVICE Block times_beta(Block x, const Decays &decays, int band) {
    UNROLLED (r, 2)
        UNROLLED (c, 4) x(r, c) *= decays.beta[16 * band + Block::col_of(c)];
    return x;
}

// (I + G beta) H = -G within each diagonal block. A lane finds two columns of one.
FL_DEVICE void substitute(Shared &shared) {
    const int band = lane_index() / 8, col = lane_index() % 8 * 2;
    float2 weighted[16]; // beta H
    UNROLLED (i, 16) {
        float *row = shared.diagonal[band][i];
        float2 sum = (float2 &)row[col];
        UNROLLED (quad, 4) {
            if (4 * quad >= i) continue;
            const Vec<4> g = load<float, 4>({row, 0, FL_FLOAT32}, 0, 4 * quad);
            UNROLLED (j, 4)
                if (4 * quad + j < i)
                    sum.x += g[j] * weighted[4 * quad + j].x, sum.y += g[j] * weighted[4 * quad + j].y;
        }
        const float beta = shared.decays.beta[16 * band + i];
        weighted[i] = {-beta * sum.x, -beta * sum.y};
        __syncwarp();
        (float2 &)row[col] = {-sum.x, -sum.y};
    }
    __syncwarp();
}

FL_DEVICE void store_block(Fragment x, Dense<CHUNK> triangle, int i, int j) {
    trade_words(x.r, lane_index());
    const int row = 16 * i + Block::row_of(lane_index() % 2), col = 16 * j + lane_index() % 4 / 2 * WIDE;
    *(uint4 *)address_of(triangle, row, col) = {x.r[0], x.r[1], x.r[2], x.r[3]};
}

// With A = I + beta H, a block below the diagonal is H_ij = -(I + H_ii beta) (the sum of G_ik A_kj for j <= k
// < i). Transposed, every operand of that is laid out as an accumulator is.
template <typename T>
FL_DEVICE void solve(Triangle<Block> &g, const Dense<CHUNK> (&solver)[2], Shared &shared) {
    Triangle<Split<T>> known; // G below the diagonal, and H on it
    const auto for_each = [](auto visit) {
        UNROLLED (r, 2)
            UNROLLED (c, 4) visit(r, c, Block::row_of(r), Block::col_of(c));
    };
    UNROLLED (i, BANDS) {
        for_each([&](int r, int c, int row, int col) { shared.diagonal[i][row][col] = g(i, i)(r, c); });
        UNROLLED (j, BANDS)
            if (j < i) known(i, j) = Split<T>(g(i, j));
    }
    __syncwarp();
    substitute(shared);

    UNROLLED (column, BANDS) {
        const int j = BANDS - 1 - column;
        Split<T> a[BANDS]; // A_kj^T
        UNROLLED (i, BANDS) {
            if (i < j) continue;
            Block h{}; // H_ij^T
            if (i == j) {
                for_each([&](int r, int c, int row, int col) { h(r, c) = shared.diagonal[j][row][col]; });
                known(j, j) = Split<T>(h);
                for_each([&](int r, int c, int row, int col) { h(r, c) = shared.diagonal[j][col][row]; });
            } else {
                UNROLLED (k, BANDS)
                    if (k >= j && k < i) add_product(h, a[k], known(i, k));
                add_product(h, Split<T>(times_beta(h, shared.decays, i)), known(i, i));
                h.scale(-1);
            }
            const Split<T> stored(h);
            store_block(stored.high, solver[0], j, i), store_block(stored.low, solver[1], j, i);
            h = times_beta(h, shared.decays, i);
            if (i == j) for_each([&](int r, int c, int row, int col) { h(r, c) += row == col; });
            a[i] = Split<T>(h);
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(32 * WARPS, 4)
    prepare_kernel(const __grid_constant__ Job job, const unsigned records) {
    __shared__ Shared of_warp[WARPS];
    Shared &shared = of_warp[warp_index()];
    const fl_delta_problem &p = job.p;
    const unsigned record = blockIdx.x * WARPS + warp_index();
    if (record >= records) return;
    const Chunk chunk = chunk_in(p.sequences, record / job.heads);
    const int head = record % job.heads, key_head = head / p.group;
    if (chunk.rows == 0) return;
    UNROLLED (i, 2 * KEY_PANELS) {
        const int row = min(lane_index() + i / KEY_PANELS * 32, chunk.rows - 1), col = i % KEY_PANELS * 64;
        if (col < p.key_dim) prefetch_to_l2(address_of(part_of(p.k, chunk, key_head), row, col));
        if (col < p.key_dim) prefetch_to_l2(address_of(part_of(p.q, chunk, key_head), row, col));
    }
    find_decays(job, chunk, head, shared.decays);

    Triangle<Block> x;
    multiply_by_keys<T, true>(x, p, chunk, key_head, shared);
    decay<true>(x, 1, shared);
    solve<T>(x, {job.triangle(job.solvers[0], chunk, head), job.triangle(job.solvers[1], chunk, head)},
             shared);

    multiply_by_keys<T, false>(x, p, chunk, key_head, shared);
    decay<false>(x, p.scale, shared);
    UNROLLED (i, BANDS)
        UNROLLED (j, BANDS)
            if (j <= i)
                store_block(left_operand<T>(x(i, j))(0, 0), job.triangle(job.scores, chunk, head), i, j);
    store_gates<T>(job, record, shared.decays, shared.norms);
}

__global__ void gate_gradients_kernel(const __grid_constant__ Job job, const unsigned records) {
    const unsigned record = (unsigned)(thread_in_grid() / 32);
    if (record < records)
        store_gate_gradients(job, chunk_in(job.p.sequences, record / job.heads), record % job.heads);
}

} // namespace

fl_status prepare(const fl_call *call, const Job &job) {
    const int64_t records = slot_count(job.p.sequences) * job.heads;
    return with_half_type(job.p.q.dtype, [&](auto type) {
        return launch(call, prepare_kernel<decltype(type)>, grid_over(32 * records, 32 * WARPS), job,
                      (unsigned)records);
    });
}

fl_status finish_gates(const fl_call *call, const Job &job) {
    const int64_t slots = slot_count(job.p.sequences), records = slots * job.heads;
    FL_TRY(launch(call, gate_gradients_kernel, grid_over(32 * records), job, (unsigned)records));
    FL_TRY(sum_partials(call, job.gate_sums[0], slots, job.heads, job.p.da_log));
    return sum_partials(call, job.gate_sums[1], slots, job.heads, job.p.ddt_bias);
}

} // namespace fl::delta
