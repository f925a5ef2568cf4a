// Attention for few queries, where the time goes into reading K and V.
//
// The queries and heads that share a KV head (GQA) are the 16 rows of one GEMM, so a job reads that head
// once. A job's keys are split among blocks, and a block's among its warps, 16 at a time. Each warp leaves a
// Part: its unnormalised output and softmax. The block merges those, and a second kernel the blocks', in a
// fixed order.
//
// In a decode step the same kernel also norms and rotates the new q and k, and appends k and v to the KV
// cache. The length comes from device memory, and the older keys are fetched while the previous kernel still
// runs.
#include "cuda/attention/attention_softmax.cuh"

namespace fl::decode {
namespace {

constexpr int ROWS = 16, WARP_KEYS = 16;
constexpr int MAX_SPLITS = 64, MERGE_WARPS = 8;

template <int DIM>
struct alignas(16) Part {
    float o[DIM], reference, sum;
};

template <int DIM_>
struct Shape {
    static constexpr int DIM = DIM_, WARPS = DIM > 128 ? 2 : 4, THREADS = 32 * WARPS,
                         KEYS = WARPS * WARP_KEYS;
    static constexpr int STAGES = DIM == 64 ? 4 : 2; // 64 KB, so that three blocks share an SM
    static constexpr int ROW_THREADS = DIM / WIDE;

    struct Shared {
        Tile<ROWS, DIM> q;
        union {
            Tile<KEYS, DIM> ring[STAGES][2]; // k and v
            Part<DIM> parts[WARPS][ROWS];
        };
        uint4 fresh[2][ROW_THREADS]; // the new k and v
        Pack<float, WIDE> unrotated[THREADS];
    };
};

// Up to ROWS rows of one KV head's group, which are ordered by query, then head.
struct Job {
    int batch, kv_head, group_heads, first_row, rows;

    FL_DEVICE Job(const fl_attention_problem &p, int index) : group_heads(p.heads / p.kv_heads) {
        const int all_rows = group_heads * p.mask.q_len, tiles = (all_rows + ROWS - 1) / ROWS;
        batch = index / tiles / p.kv_heads, kv_head = index / tiles % p.kv_heads;
        first_row = index % tiles * ROWS, rows = min(ROWS, all_rows - first_row);
    }

    FL_DEVICE int query(int row) const { return (first_row + row) / group_heads; }
    FL_DEVICE int head(int row) const { return kv_head * group_heads + (first_row + row) % group_heads; }
};

// ---- The new token ----

// Brings the job's queries into shared memory and, in a decode step, the new k and v, as rows -2 and -1. A
// thread keeps its columns, so it can prepare everything else before the heads exist.
//
// With WHOLE_ROWS the norms span all heads, so every block reads all of its token's q and k.
template <typename T, typename S, bool WHOLE_ROWS>
struct Intake {
    int col = threadIdx.x % S::ROW_THREADS * WIDE, first_row;
    const Pack<T, WIDE> *first_source;
    Vec<WIDE> cos, sin = {}, gains[2] = {}; // sin has the sign that the column's partner takes
    int partners[WIDE];
    float query_scale = 1;

    FL_DEVICE Intake(const fl_cached_attention_problem &p, const Job &job, int step)
        : first_row(p.clock.step ? -2 : 0),
          first_source(source(p, job, first_row + threadIdx.x / S::ROW_THREADS)) {
        const auto angles = [&](fl_heads table) {
            return (const float *)table.data + job.batch * table.batch_stride + step * table.seq_stride + col;
        };
        const float *cosines = angles(p.cos), *sines = angles(p.sin);
        UNROLLED (i, WIDE) {
            const int own = col + i, half = p.rotary / 2;
            const int other = p.interleaved ? own ^ 1 : own < half ? own + half : own - half;
            cos[i] = 1, partners[i] = own < p.rotary ? other : own;
            if (own < p.rotary) cos[i] = cosines[i], sin[i] = sines[i];
        }
        if constexpr (WHOLE_ROWS)
            gains[0] = gain_of(p, job, first_row + threadIdx.x / S::ROW_THREADS);
        else if (p.gains[0].data && col < p.attention.dim)
            UNROLLED (j, 2)
                UNROLLED (i, WIDE) gains[j][i] = load<T, 1>(p.gains[j], 0, col + i)[0] + p.gain_offset;
        if (p.query_scales) query_scale = p.query_scales[job.batch * p.clock.steps + step];
        UNROLLED (i, WIDE) sin[i] = col + i < partners[i] ? -sin[i] : sin[i];
    }

    // Null if the thread has nothing of this row.
    FL_DEVICE const Pack<T, WIDE> *source(const fl_cached_attention_problem &p, const Job &job,
                                          int row) const {
        const fl_heads &from = row == -2 ? p.k : row == -1 ? p.v : p.attention.q;
        const int head = row < 0 ? job.kv_head : job.head(row), query = row < 0 ? 0 : job.query(row);
        const T *at = (const T *)from.data + job.batch * from.batch_stride + head * from.head_stride +
                      query * from.seq_stride + col;
        return row < job.rows && col < p.attention.dim ? (const Pack<T, WIDE> *)at : nullptr;
    }

    // With WHOLE_ROWS, each head has weights of its own.
    FL_DEVICE Vec<WIDE> gain_of(const fl_cached_attention_problem &p, const Job &job, int row) const {
        const int first = (row < 0 ? job.kv_head : job.head(row)) * p.attention.dim + col;
        Vec<WIDE> gain = {};
        if (row < job.rows && col < p.attention.dim)
            UNROLLED (i, WIDE) gain[i] = load<T, 1>(p.gains[row < 0], 0, first + i)[0] + p.gain_offset;
        return gain;
    }

    // The reciprocal RMS of all of q, and of all of k. The whole block calls it.
    static FL_DEVICE Vec<2> whole_row_factors(const fl_cached_attention_problem &p, const Job &job) {
        constexpr int STEP = S::THREADS * WIDE, IN_FLIGHT = 2;
        const int widths[] = {p.attention.heads * p.attention.dim, p.attention.kv_heads * p.attention.dim};
        Vec<2> squares = {};
#pragma unroll 1
        for (int first = threadIdx.x * WIDE; first < widths[0]; first += IN_FLIGHT * STEP) {
            Pack<T, WIDE> packs[2][IN_FLIGHT] = {};
            UNROLLED (side, 2)
                UNROLLED (j, IN_FLIGHT)
                    if (first + j * STEP < widths[side])
                        packs[side][j] = pack_at<T, WIDE>(
                            fl_head_rows(side ? p.k : p.attention.q, job.batch, 0), 0, first + j * STEP);
            UNROLLED (side, 2)
                UNROLLED (j, IN_FLIGHT) {
                    const Vec<WIDE> x = unpack(packs[side][j]);
                    UNROLLED (i, WIDE) squares[side] += x[i] * x[i];
                }
        }
        squares = reduce_row(squares);
        UNROLLED (side, 2) squares[side] = rsqrtf(__fdividef(squares[side], widths[side]) + p.eps);
        return squares;
    }

    // Whole warps call these two.
    FL_DEVICE void normalise(const fl_cached_attention_problem &p, Vec<WIDE> &x, bool is_key) const {
        float squares = 0;
        UNROLLED (i, WIDE) squares += x[i] * x[i];
        const float rstd =
            rsqrtf(__fdividef(reduce_lanes(squares, S::ROW_THREADS, Sum{}), p.attention.dim) + p.eps);
        UNROLLED (i, WIDE) x[i] *= rstd * (is_key ? gains[1][i] : gains[0][i]);
    }

    FL_DEVICE void rotate(Vec<WIDE> &x, Pack<float, WIDE> *unrotated) const {
        unrotated[threadIdx.x] = pack<float>(x);
        __syncwarp();
        const float *head = (const float *)&unrotated[threadIdx.x] - col;
        UNROLLED (i, WIDE) x[i] = x[i] * cos[i] + head[partners[i]] * sin[i];
        __syncwarp();
    }

    FL_DEVICE void run(const fl_cached_attention_problem &p, const Job &job,
                       typename S::Shared &shared) const {
        Pack<T, WIDE> early = {}; // asked for first, it arrives with the whole rows
        Vec<2> factors = {};
        if constexpr (WHOLE_ROWS) {
            if (first_source) early = *first_source;
            factors = whole_row_factors(p, job);
        }
#pragma unroll 1
        for (int first = first_row; first < job.rows; first += S::THREADS / S::ROW_THREADS) {
            const int row = first + threadIdx.x / S::ROW_THREADS;
            const Pack<T, WIDE> *from = first == first_row ? first_source : source(p, job, row);
            Pack<T, WIDE> stored = WHOLE_ROWS && first == first_row ? early : from ? *from : Pack<T, WIDE>{};
            Vec<WIDE> x = unpack(stored);
            if constexpr (WHOLE_ROWS) {
                const Vec<WIDE> gain = first == first_row ? gains[0] : gain_of(p, job, row);
                UNROLLED (i, WIDE) x[i] *= (row < 0 ? factors[1] : factors[0]) * gain[i];
            } else if (p.gains[0].data) {
                normalise(p, x, row == -2);
            }
            if (p.rotary > 0) rotate(x, shared.unrotated);
            if (row >= 0)
                UNROLLED (i, WIDE) x[i] *= query_scale;
            if (row != -1) stored = pack<T>(x);
            if (row < job.rows)
                *(Pack<T, WIDE> *)(row < 0 ? (void *)&shared.fresh[row + 2][col / WIDE]
                                           : shared.q.pointer_to(row, col)) = stored;
        }
    }
};

// Puts the new k and v into the KV cache, and into the tiles that were fetched without them.
template <typename S>
FL_DEVICE void append(const fl_attention_problem &p, const Job &job, typename S::Shared &shared, int stage,
                      int slot, int first_key) {
    if (threadIdx.x < 2 * S::ROW_THREADS) {
        const int side = threadIdx.x / S::ROW_THREADS, col = threadIdx.x % S::ROW_THREADS * WIDE;
        const uint4 fresh = shared.fresh[side][col / WIDE];
        *(uint4 *)shared.ring[stage][side].pointer_to(slot - first_key, col) = fresh;
        if (job.first_row == 0 && col < p.dim)
            *(uint4 *)fl_rows_from(fl_head_rows(side ? p.v : p.k, job.batch, job.kv_head), slot, col).data =
                fresh;
    }
    __syncthreads();
}

// ---- Merging ----

// Eight columns of a Part.
struct Merged {
    Vec<WIDE> o = {};
    float reference = Softmax<ROWS>::UNSET, sum = 0;

    // Takes part_at(i) for each i below COUNT, unless that is null, and does the same across the lanes that
    // are a multiple of LANES apart. All loads come first: one after another, they would take longer than the
    // walk.
    template <int COUNT, int LANES = 32, typename PartAt>
    static FL_DEVICE Merged of(int col, PartAt part_at) {
        Merged each[COUNT], all;
        UNROLLED (i, COUNT)
            if (const auto *part = part_at(i))
                each[i] = {unpack(*(const Pack<float, WIDE> *)(part->o + col)), part->reference, part->sum};
        UNROLLED (i, COUNT) all.reference = fmaxf(all.reference, each[i].reference);
        all.reference = across<LANES>(all.reference, Max{});
        UNROLLED (i, COUNT) {
            const float weight = fast_exp2(each[i].reference - all.reference);
            UNROLLED (j, WIDE) all.o[j] += each[i].o[j] * weight;
            all.sum += each[i].sum * weight;
        }
        UNROLLED (j, WIDE) all.o[j] = across<LANES>(all.o[j], Sum{});
        all.sum = across<LANES>(all.sum, Sum{});
        return all;
    }

    template <int LANES, typename Combine>
    static FL_DEVICE float across(float x, Combine combine) {
        UNROLLED (step, 5)
            if (1 << step >= LANES) x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1 << step));
        return x;
    }

    template <int DIM>
    FL_DEVICE void save(Part<DIM> &part, int col) const {
        *(Pack<float, WIDE> *)(part.o + col) = pack<float>(o);
        if (col == 0) part.reference = reference, part.sum = sum;
    }

    // Whole warps call it.
    template <typename T>
    FL_DEVICE void finish(const fl_attention_problem &p, const Job &job, int row, int col) {
        Softmax<8> softmax(true);
        softmax.reference[0] = reference, softmax.sum[0] = sum / 4; // it adds up four lanes
        const float factor = softmax.finish(p, 0, job.batch, job.head(row), job.query(row));
        UNROLLED (j, WIDE) o[j] *= factor;
        if (col < p.dim) store<T>(fl_head_rows(p.out, job.batch, job.head(row)), job.query(row), col, o);
    }
};

// Calls visit(row, col) in whole warps, whose spare threads repeat the last row.
template <int DIM, typename Visit>
FL_DEVICE void for_each_pack(const Job &job, Visit visit) {
    constexpr int PACKS = DIM / WIDE;
    for (int i = threadIdx.x; i / 32 * 32 < job.rows * PACKS; i += blockDim.x)
        visit(min(i / PACKS, job.rows - 1), i % PACKS * WIDE);
}

// `parts` is [jobs, splits, ROWS]. A block merges one row, of the `rows` that a job can have.
template <typename T, int DIM>
__global__ void __launch_bounds__(32 * MERGE_WARPS, 1)
    merge_kernel(const __grid_constant__ fl_attention_problem p, const Part<DIM> *parts, int splits,
                 int rows) {
    constexpr int PACKS = DIM / WIDE, GROUPS = 32 * MERGE_WARPS / PACKS;
    __shared__ Part<DIM> of_warp[MERGE_WARPS];
    const int index = blockIdx.x / rows, row = blockIdx.x % rows, col = threadIdx.x % PACKS * WIDE;
    const Job job(p, index);
    follow_previous_kernel();
    if (row >= job.rows) return;
    Merged::of<MAX_SPLITS / GROUPS, PACKS>(col, [&](int i) {
        const int split = i * GROUPS + threadIdx.x / PACKS;
        return split < splits ? &parts[(index * splits + split) * ROWS + row] : nullptr;
    }).save(of_warp[warp_index()], col);
    __syncthreads();
    if (warp_index() == 0)
        Merged::of<MERGE_WARPS>(col, [&](int warp) {
            return &of_warp[warp];
        }).template finish<T>(p, job, row, col);
}

// ---- The walk ----

// The keys of one block, and which of them its rows see.
template <typename S>
struct Share {
    fl_interval own[2]; // to the thread's rows
    fl_interval keys = {};
    const uint8_t *kept;

    // `slot` is the new key's place in a decode step, and otherwise -1.
    FL_DEVICE Share(const fl_mask &mask, const Job &job, int slot, int split, int splits)
        : kept(key_mask_of(mask, job.batch)) {
        fl_mask so_far = mask;
        so_far.cu_seqlens_q = {}; // there are none, and this spares the search
        if (slot >= 0) so_far.k_len = slot + 1;
        UNROLLED (r, 2) {
            const int row = Accumulator<ROWS, WARP_KEYS>::row_of(r);
            own[r] = row < job.rows ? fl_visible_keys(&so_far, job.batch, job.query(row), {0, so_far.k_len})
                                    : fl_interval{};
        }
        const fl_interval any = warp_hull(hull(or_nothing(own[0]), or_nothing(own[1])));
        if (is_empty(any)) return;
        const int each = ((any.end - any.first + S::KEYS - 1) / S::KEYS + splits - 1) / splits * S::KEYS;
        keys.first = any.first + split * each, keys.end = min(any.end, keys.first + each);
    }

    // Bit i tells whether key first + i is in the share, and key_mask keeps it.
    FL_DEVICE uint64_t bits_read(int first) const {
        bool read[S::KEYS / 32];
        UNROLLED (word, S::KEYS / 32) {
            const int key = first + 32 * word + lane_index();
            read[word] = key < keys.end && (!kept || kept[key]);
        }
        uint64_t bits = 0;
        UNROLLED (word, S::KEYS / 32) bits |= (uint64_t)__ballot_sync(ALL_LANES, read[word]) << 32 * word;
        return bits;
    }
};

// A thread's part in copying one tile of k and v after another. With a warp to a scheduler, the count of
// instructions is what a tile costs, so the addresses are carried along.
template <typename S>
struct Fetcher {
    static constexpr int STEP = S::THREADS / S::ROW_THREADS; // between its rows
    int row = threadIdx.x / S::ROW_THREADS, col = threadIdx.x % S::ROW_THREADS * WIDE;
    const uint16_t *next[2];

    FL_DEVICE Fetcher(const fl_attention_problem &p, const Job &job, int first) {
        UNROLLED (side, 2) {
            const fl_heads &x = side ? p.v : p.k;
            next[side] = (const uint16_t *)x.data + job.batch * x.batch_stride + job.kv_head * x.head_stride +
                         (first + row) * x.seq_stride + col;
        }
    }

    // Keys whose bits are clear become zeros, so they can hold anything.
    FL_DEVICE void fetch_next(const fl_attention_problem &p, Tile<S::KEYS, S::DIM> (&stage)[2],
                              uint64_t bits) {
        bits = col < p.dim ? bits >> row : 0;
        UNROLLED (i, S::KEYS / STEP)
            UNROLLED (side, 2) {
                copy_async(stage[side].at(row + i * STEP % 8, col).plus(i * STEP / 8 * 8, 0), next[side],
                           bits >> i * STEP & 1);
                next[side] += STEP * (side ? p.v : p.k).seq_stride;
            }
    }
};

template <typename T, typename S, bool WHOLE_ROWS>
__global__ void __launch_bounds__(S::THREADS, 3)
    attention_kernel(const __grid_constant__ fl_cached_attention_problem cached, const ScoreScale scale,
                     Part<S::DIM> *parts, int splits) {
    extern __shared__ __align__(128) char shared_bytes[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(shared_bytes);
    const fl_attention_problem &p = cached.attention;
    const Job job(p, blockIdx.x / splits);
    if (!cached.clock.step) wait_for_previous_kernel(); // which may have made the keys
    admit_next_kernel();
    const int step = cached.clock.step ? fl_current_step(cached.clock) : 0;
    const int slot = cached.clock.step ? p.mask.k_len - cached.clock.steps + step : -1;
    const Share<S> share(p.mask, job, slot, blockIdx.x % splits, splits);

    Fetcher<S> fetcher(p, job, share.keys.first);
    const auto fetch = [&](int stage, int first, uint64_t read) {
        const uint64_t unwritten = (unsigned)(slot - first) < S::KEYS ? 1ull << (slot - first) : 0;
        if (first < share.keys.end) fetcher.fetch_next(p, shared.ring[stage], read & ~unwritten);
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0, first = share.keys.first; stage < S::STAGES; stage++, first += S::KEYS)
        fetch(stage, first, share.bits_read(first));
    const Intake<T, S, WHOLE_ROWS> intake(cached, job, step);
    wait_for_previous_kernel();
    intake.run(cached, job, shared);

    const int warp = warp_index();
    Accumulator<ROWS, S::DIM> o{};
    Softmax<ROWS> softmax(true);
    for (int first = share.keys.first, stage = 0; first < share.keys.end;
         first += S::KEYS, stage = (stage + 1) % S::STAGES) {
        const int next = first + S::STAGES * S::KEYS;
        const uint64_t read_next = share.bits_read(next);
        const unsigned read = (unsigned)(share.bits_read(first) >> warp * WARP_KEYS);
        wait_for_older_copies<S::STAGES - 1>();
        __syncthreads();
        if (contains({first, first + S::KEYS}, slot)) append<S>(p, job, shared, stage, slot, first);

        const auto of_warp = [&](int side) -> const auto & {
            return reinterpret_cast<const Tile<WARP_KEYS, S::DIM> *>(&shared.ring[stage][side])[warp];
        };
        Accumulator<ROWS, WARP_KEYS> s{};
        multiply_add<T, S::DIM>(s, operand<LEFT, ALONG_ROWS>(shared.q, 0),
                                operand<RIGHT, ALONG_ROWS>(of_warp(0), 0));
        UNROLLED (r, s.OWN_ROWS) {
            if (scale.capped())
                UNROLLED (c, s.OWN_COLS) s(r, c) = scale.cap(s(r, c));
            s.hide(r, 0, read & bits_of(share.own[r], first + warp * WARP_KEYS)); // and Q's unwritten rows
        }
        softmax.step(s, o, scale.to_log2);
        multiply_add<T, WARP_KEYS>(o, left_operand<T>(s), operand<RIGHT, DOWN_COLUMNS>(of_warp(1), 0));
        __syncthreads();
        fetch(stage, next, read_next);
    }

    UNROLLED (r, o.OWN_ROWS) {
        Part<S::DIM> &part = shared.parts[warp][o.row_of(r)];
        const float sum = reduce_lanes(softmax.sum[r], 4, Sum{});
        if (o.row_of(r) >= job.rows) continue;
        UNROLLED (c, o.OWN_COLS) part.o[o.col_of(c)] = o(r, c);
        if (lane_index() % 4 == 0) part.reference = softmax.reference[r], part.sum = sum;
    }
    __syncthreads();
    for_each_pack<S::DIM>(job, [&](int row, int col) {
        Merged merged = Merged::of<S::WARPS>(col, [&](int from) { return &shared.parts[from][row]; });
        if (splits == 1)
            merged.finish<T>(p, job, row, col);
        else
            merged.save(parts[blockIdx.x * ROWS + row], col);
    });
}

// Enough blocks for two on each SM, unless one block would be done before a merge could be.
int split_count(const fl_call *call, const fl_attention_problem &p, int64_t jobs) {
    constexpr int MIN_KEYS = 128, MAX_UNSPLIT_KEYS = 384; // on an H100, in a step of Llama-3.2-1B
    const int64_t keys = p.mask.window ? fl_min(p.mask.k_len, p.mask.window + p.mask.q_len) : p.mask.k_len;
    if (keys <= MAX_UNSPLIT_KEYS) return 1;
    return (int)fl_max(1, fl_min(fl_min(2 * gpu_of(call).sm_count / jobs, keys / MIN_KEYS), MAX_SPLITS));
}

template <typename T, int DIM>
fl_status run(const fl_call *call, const fl_cached_attention_problem &cached) {
    using S = Shape<DIM>;
    const fl_attention_problem &p = cached.attention;
    const int64_t rows = p.heads / p.kv_heads * p.mask.q_len,
                  jobs = p.batch * p.kv_heads * fl_ceil_div(rows, ROWS);
    const int splits = split_count(call, p, jobs);
    const size_t bytes = splits > 1 ? jobs * splits * ROWS * sizeof(Part<DIM>) : 0;
    Part<DIM> *parts;
    FL_TRY(fl_reserve(call, 1, &bytes, (void **)&parts));

    FL_TRY(launch(call,
                  cached.norms_whole_rows ? attention_kernel<T, S, true> : attention_kernel<T, S, false>,
                  {jobs * splits, dim3(S::THREADS), sizeof(typename S::Shared), EARLY}, cached, ScoreScale(p),
                  parts, splits));
    if (splits == 1) return FL_OK;
    const int job_rows = (int)fl_min(rows, ROWS);
    return launch(call, merge_kernel<T, DIM>, {jobs * job_rows, dim3(32 * MERGE_WARPS), 0, EARLY}, p, parts,
                  splits, job_rows);
}

} // namespace

fl_status attention_forward(const fl_call *call, const fl_attention_problem &p) {
    fl_cached_attention_problem plain = {};
    plain.attention = p;
    return cached_attention(call, &plain);
}

} // namespace fl::decode

fl_status fl::cached_attention(const fl_call *call, const fl_cached_attention_problem *p) {
    return with_type_and_dim(
        p->attention, [&](auto type, auto dim) { return decode::run<decltype(type), dim.value>(call, *p); });
}
