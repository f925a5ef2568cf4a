// Makes what a chunk needs and no state affects: the gates, P and H. rule.cuh has the formulas.
//
// A block takes one chunk of one key head, and its value heads in turn. A warp has one band of 16 rows. It
// inverts its diagonal block of I + beta G by substitution, and then finds its band of H from right to left.
// A series in G would be faster, but its terms reach 1e16 when keys repeat.
#include "cuda/delta/rule.cuh"

namespace fl::delta {
namespace {

constexpr int BANDS = CHUNK / 16, THREADS = 32 * BANDS;
// A smaller g counts as this. Its decay is 4e-18, and the running sums keep the digits of the others.
constexpr float LEAST_G = -40;

using Block = Accumulator<16, 16>;
using System = float[CHUNK][CHUNK + 4]; // the padding spreads a right operand over all banks

struct Shared {
    union {
        struct {
            Panel q[KEY_PANELS], k[KEY_PANELS];
        };
        System system; // beta G, with the inverse of I plus each diagonal block in its place
    };
    Norms norms;
    bool is_zero[2][CHUNK]; // each token's q, and its k
    Decays decays;
};

// ---- Gates, by one warp with two tokens in each lane ----

// Rows past the chunk's end neither decay nor write.
FL_DEVICE void make_gates(const Job &job, const Chunk &chunk, int head, Shared &shared) {
    const fl_delta_problem &p = job.p;
    const float a_log = p.a_log.data ? load_any<1>(p.a_log, 0, head)[0] : 0;
    const float dt_bias = p.dt_bias.data ? load_any<1>(p.dt_bias, 0, head)[0] : 0;
    const int first = 2 * (fresh_thread_index() % 32);
    float given_g[2], given_beta[2];
    bool restarts[2];
    UNROLLED (i, 2) {
        const int row = min(first + i, chunk.rows - 1);
        given_g[i] = load_any<1>(chunk.of(p.g, head), row, 0)[0];
        given_beta[i] = load_any<1>(chunk.of(p.beta, head), row, 0)[0];
        restarts[i] = fl_restarts_at(&p.sequences, chunk.span.batch, chunk.first + row);
    }

    fl_gate g[2], beta[2];
    float log2_decay[2];
    int start[2];
    UNROLLED (i, 2) {
        const int row = first + i;
        g[i] = p.a_log.data ? fl_decay_gate(given_g[i] + dt_bias, expf(a_log)) : fl_gate{given_g[i], 1};
        beta[i] = fl_beta_gate(given_beta[i], p.beta_limit);
        start[i] = restarts[i] && row < chunk.rows ? row : -1;
        if (row >= chunk.rows) beta[i] = {};
        if (row >= chunk.rows || start[i] >= 0) g[i] = {};
        if (g[i].value < LEAST_G) g[i] = {LEAST_G, 0};
        log2_decay[i] = g[i].value * FL_LOG2E;
    }
    scan_pairs(log2_decay, Sum{});
    scan_pairs(start, [](int a, int b) { return max(a, b); });
    const float last_log2_decay = __shfl_sync(ALL_LANES, log2_decay[1], 31);
    const int last_start = __shfl_sync(ALL_LANES, start[1], 31);

    ChainGates &chain = job.chain_gates[job.index_of(chunk, head)];
    UNROLLED (i, 2) {
        const int row = first + i;
        const auto fill = [&](Decays &to) {
            to.beta[row] = beta[i].value, to.log2_decay[row] = log2_decay[i], to.start[row] = start[i];
        };
        fill(shared.decays);
        const float kept = start[i] < 0 ? fast_exp2(log2_decay[i]) : 0;
        const float lasting = row >= last_start ? fast_exp2(last_log2_decay - log2_decay[i]) : 0;
        // A row of zeros has a factor of 1000, with which a float16 operand could overflow for nothing.
        const float m = shared.is_zero[0][row] ? 0 : p.scale * shared.norms.q[row];
        const float n = shared.is_zero[1][row] ? 0 : shared.norms.k[row];
        chain.beta[row] = beta[i].value, chain.read[row] = kept * m;
        chain.recall[row] = -kept * n, chain.recall_gradient[row] = -kept * n * beta[i].value;
        chain.write[row] = lasting * n * beta[i].value, chain.write_gradient[row] = lasting * n;
        if (row == CHUNK - 1) chain.carry = kept;
        if (!job.gradient_gates) continue;
        GradientGates &rest = job.gradient_gates[job.index_of(chunk, head)];
        fill(rest.decays);
        rest.kept[row] = kept, rest.lasting[row] = lasting;
        rest.g[row] = g[i].value, rest.g_slope[row] = g[i].slope, rest.beta_slope[row] = beta[i].slope;
    }
}

// ---- Products of q and k ----

// Adds a band's products with the keys up to its own, and notes its rows' norms.
template <typename T>
FL_DEVICE void multiply_by_keys(Block (&products)[BANDS], const Panel *x, const Panel *k, int band,
                                bool l2_norm, float *factors, bool *is_zero) {
    Block squares{};
    UNROLLED (panel, KEY_PANELS) {
        Rounded<64> rows;
        UNROLLED (step, 4) rows.fragments[step] = operand<LEFT, ALONG_ROWS>(x[panel], 16 * band)(0, step);
        const auto left = [&](int, int step) { return rows.fragments[step]; };
        multiply_add<T, 64>(squares, left, [&](int, int step) {
            const uint32_t *r = rows.fragments[step].r;
            return Fragment{r[0], r[2], r[1], r[3]};
        });
        UNROLLED (j, BANDS)
            if (j <= band)
                multiply_add<T, 64>(products[j], left, operand<RIGHT, ALONG_ROWS>(k[panel], 16 * j));
    }
    UNROLLED (r, 2)
        UNROLLED (c, 4) {
            const int row = 16 * band + Block::row_of(r);
            if (Block::row_of(r) != Block::col_of(c)) continue;
            factors[row] = l2_norm ? rsqrtf(squares(r, c) + FL_L2_EPS) : 1, is_zero[row] = squares(r, c) == 0;
        }
}

// ---- The system ----

FL_DEVICE void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// What a tensor core drops of a float.
FL_DEVICE float beyond_tf32(float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000); }

// c += a times the system's block (i, j), in three TF32 terms, since these sums cancel when keys repeat. The
// order of a sum is free, so the instruction's terms t and t + 4 are the accumulator's columns 2 t and 2 t
// + 1.
FL_DEVICE void add_product(Block &c, const Block &a, const System &system, int i, int j) {
    UNROLLED (step, 2) {
        const float *x = a.pieces[0][step], high[] = {x[0], x[2], x[1], x[3]};
        float low[4];
        UNROLLED (e, 4) low[e] = beyond_tf32(high[e]);
        UNROLLED (piece, 2) {
            const int row = 16 * i + Block::col_of(2 * step), col = 16 * j + Block::row_of(piece);
            const float b0 = system[row][col], b1 = system[row + 1][col];
            mma_tf32(c.pieces[0][piece], low, b0, b1);
            mma_tf32(c.pieces[0][piece], high, beyond_tf32(b0), beyond_tf32(b1));
            mma_tf32(c.pieces[0][piece], high, b0, b1);
        }
    }
}

// A lane finds one column.
FL_DEVICE void invert_diagonal_block(System &system, int band) {
    const int first = 16 * band, col = lane_index() % 16;
    float x[16];
    __syncwarp();
    UNROLLED (i, 16) {
        x[i] = i == col;
        UNROLLED (quad, (i + 3) / 4) {
            const Vec<4> l = load<float, 4>({system[first + i], 0, FL_FLOAT32}, 0, first + 4 * quad);
            UNROLLED (j, 4)
                if (4 * quad + j < i) x[i] -= l[j] * x[4 * quad + j];
        }
    }
    __syncwarp();
    if (lane_index() < 16)
        UNROLLED (i, 16) system[first + i][first + col] = x[i];
}

// Turns a band of G into that of H, by H (I + beta G) = -G.
FL_DEVICE void solve(Block (&x)[BANDS], const System &system, int band) {
    UNROLLED (i, BANDS) {
        const int j = BANDS - 1 - i;
        if (j > band) continue;
        Block solved{};
        add_product(solved, x[j], system, j, j);
        solved.scale(-1), x[j] = solved;
        UNROLLED (earlier, j) add_product(x[earlier], solved, system, j, earlier);
    }
}

template <typename T>
FL_DEVICE void store_block(const Block &x, fl_rows triangle, int band, int j) {
    uint32_t words[4];
    UNROLLED (i, 4) words[i] = pack_pair<T>(x(i / 2, i % 2 * 2), x(i / 2, i % 2 * 2 + 1));
    trade_words(words, lane_index());
    const int row = 16 * band + Block::row_of(lane_index() % 4 / 2), col = 16 * j + lane_index() % 2 * WIDE;
    pack_at<T, WIDE>(triangle, row, col) = {{words[0], words[1], words[2], words[3]}};
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 3) prepare_kernel(const __grid_constant__ Job job) {
    __shared__ Shared shared;
    const fl_delta_problem &p = job.p;
    const Chunk chunk = chunk_in(p.sequences, blockIdx.x / p.key_heads);
    if (chunk.rows == 0) return;
    // The bands' work differs, so they take turns on each scheduler. The first has least, and makes the
    // gates.
    const int band = (warp_index() + blockIdx.x) % BANDS, key_head = blockIdx.x % p.key_heads;
    fetch<THREADS, KEY_PANELS>(shared.k, chunk.of<T>(p.k, key_head), chunk.rows, p.key_dim);
    fetch<THREADS, KEY_PANELS>(shared.q, chunk.of<T>(p.q, key_head), chunk.rows, p.key_dim);
    if (const int row = threadIdx.x % CHUNK; row < chunk.rows)
        prefetch_to_l2(
            fl_rows_from(chunk.of(threadIdx.x < CHUNK ? p.g : p.beta, key_head * p.group), row, 0).data);
    wait_for_copies();

    Block qk[BANDS] = {}, kk[BANDS] = {};
    multiply_by_keys<T>(qk, shared.q, shared.k, band, p.l2_norm, shared.norms.q, shared.is_zero[0]);
    multiply_by_keys<T>(kk, shared.k, shared.k, band, p.l2_norm, shared.norms.k, shared.is_zero[1]);
    __syncthreads();
    if (job.norms) ((float *)&job.norms[blockIdx.x])[threadIdx.x] = ((float *)&shared.norms)[threadIdx.x];
    UNROLLED (j, BANDS)
        UNROLLED (r, 2)
            UNROLLED (c, 4) {
                const int row = 16 * band + Block::row_of(r);
                const float n = shared.norms.k[16 * j + Block::col_of(c)];
                qk[j](r, c) *= p.scale * shared.norms.q[row] * n, kk[j](r, c) *= shared.norms.k[row] * n;
            }

    for (int head = key_head * p.group, end = head + p.group; head < end; head++) {
        if (band == 0) make_gates(job, chunk, head, shared);
        __syncthreads();
        const Decays &decays = shared.decays;
        const DecayRow rows[] = {{decays, 16 * band + Block::row_of(0)},
                                 {decays, 16 * band + Block::row_of(1)}};
        Block x[BANDS];
        UNROLLED (j, BANDS) {
            if (j > band) continue;
            Block scores;
            UNROLLED (r, 2)
                UNROLLED (c, 4) {
                    const int offset = 16 * j + DecayRow::offset_of(c);
                    const float decay = rows[r].below(offset);
                    scores(r, c) = qk[j](r, c) * (rows[r].is_diagonal(offset) ? 1 : decay),
                              x[j](r, c) = kk[j](r, c) * decay;
                }
            store_block<T>(scores, job.triangle(job.scores, chunk, head), band, j);
        }
        UNROLLED (r, 2) {
            const int row = 16 * band + Block::row_of(r);
            const float beta = decays.beta[row];
            UNROLLED (j, BANDS)
                UNROLLED (c, 2)
                    if (j <= band)
                        (float2 &)shared.system[row][16 * j + Block::col_of(2 * c)] = {
                            beta * x[j](r, 2 * c), beta * x[j](r, 2 * c + 1)};
        }
        invert_diagonal_block(shared.system, band);
        __syncthreads();
        solve(x, shared.system, band);
        UNROLLED (j, BANDS) {
            if (j > band) continue;
            store_block<T>(x[j], job.triangle(job.solvers[0], chunk, head), band, j);
            UNROLLED (r, 2)
                UNROLLED (c, 2) {
                    const float2 kept = unpack_pair<T>(pack_pair<T>(x[j](r, 2 * c), x[j](r, 2 * c + 1)));
                    x[j](r, 2 * c) -= kept.x, x[j](r, 2 * c + 1) -= kept.y;
                }
            store_block<T>(x[j], job.triangle(job.solvers[1], chunk, head), band, j);
        }
    }
}

static_assert(sizeof(Norms) == THREADS * sizeof(float), "a thread copies one factor");

} // namespace

fl_status prepare(const fl_call *call, const Job &job) {
    return with_half_type(job.p.q.dtype, [&](auto type) {
        return launch(call, prepare_kernel<decltype(type)>,
                      {slot_count(job.p.sequences) * job.p.key_heads, dim3(THREADS)}, job);
    });
}

} // namespace fl::delta
