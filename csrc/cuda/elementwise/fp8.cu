// Casts to FP8, of a matrix, or of a norm's or an activation's results as they are made. ops/fp8.h has the
// recipe.
//
// One kernel is launched twice. The first time, each block guesses the scales from the same sample, casts its
// share of the tiles, and notes the largest values that it met. The second time, each block reads all those
// notes, and ends there unless a guess was too low.
//
// For a cast that is kept, another kernel first takes the matrix's fingerprint. If that is unchanged, both
// launches end at once.
//
// A fused cast has a small kernel before those that write its codes, and one after, which transposes them.
//
// A thread has 8 x 8 values of a tile. Their codes go straight to the rows, and through shared memory to the
// transpose, so that both are written in whole cache lines.
#include "cuda/elementwise/activation.cuh"
#include "cuda/elementwise/norm.cuh"
#include "cuda/fp8.cuh"

namespace fl {
namespace {

constexpr int TILE = FL_FP8_TILE, LANES = TILE / WIDE, THREADS = LANES * LANES;
static_assert(THREADS == FL_SAMPLE_PACKS && FL_SAMPLE_GROUPS == THREADS / 32, "a warp samples a group");

// ---- Transposes ----

// Of 4 x 4 bytes.
FL_DEVICE void transpose(uint32_t (&x)[4]) {
    const uint32_t upper[] = {__byte_perm(x[0], x[1], 0x5140), __byte_perm(x[0], x[1], 0x7362)};
    const uint32_t lower[] = {__byte_perm(x[2], x[3], 0x5140), __byte_perm(x[2], x[3], 0x7362)};
    UNROLLED (i, 4) x[i] = __byte_perm(upper[i / 2], lower[i / 2], i % 2 ? 0x7632 : 0x5410);
}

FL_DEVICE uint2 &codes_at(fl_rows x, int64_t row, int64_t col) {
    return *(uint2 *)((uint8_t *)x.data + row * x.stride + col);
}

// A tile's transpose. Each column's slots are permuted, so that a warp's columns lie in different banks.
struct Columns {
    uint2 slots[TILE][LANES];

    FL_DEVICE uint2 &at(int col, int row) { return slots[col][row / WIDE ^ col / WIDE]; }

    // Four rows of eight columns.
    FL_DEVICE void put(int row, int col, const uint2 (&codes)[4]) {
        UNROLLED (half, 2) {
            uint32_t words[4];
            UNROLLED (i, 4) words[i] = half ? codes[i].y : codes[i].x;
            transpose(words);
            UNROLLED (i, 4) ((uint32_t *)&at(col + 4 * half + i, row))[row / 4 % 2] = words[i];
        }
    }

    // The block writes out the first `cols`, with the first code at (row, col).
    FL_DEVICE void flush(fl_rows to, int row, int col, int cols) {
        const int high = threadIdx.x / LANES, low = threadIdx.x % LANES;
        UNROLLED (i, TILE / LANES)
            if (const int own = LANES * i + high; own < cols)
                codes_at(to, row + own, col + WIDE * low) = at(own, WIDE * low);
    }
};

// ---- Sources ----
//
// A source makes RESULTS values for each place of its [rows, cols]. Result 0 fills the first target, and any
// others lie side by side in the second. `fetch` loads what ROWS packs, one above the other, are made of;
// those past the last row stay zeros. `keep` may store a pack's results as floats.

// For a source whose `fetch` does all the work.
template <typename T>
struct Fetched {
    static constexpr int RESULTS = 1;
    using Inputs = Pack<T, WIDE>;

    FL_DEVICE int results() const { return 1; }
    FL_DEVICE void make(Inputs in, Inputs (&out)[1]) const { out[0] = in; }
    FL_DEVICE void keep(int, int, const Inputs (&)[1]) const {}
};

template <typename T, bool ALIGNED>
struct Matrix : Fetched<T> {
    static constexpr int BLOCKS_PER_SM = sizeof(T) == 2 && ALIGNED ? 4 : 3;
    fl_cast_problem p;

    FL_DEVICE int format(int) const { return p.out.format; }

    template <int ROWS>
    FL_DEVICE void fetch(int row, int col, Pack<T, WIDE> (&in)[ROWS]) const {
        const fl_rows x = fl_cast_input_at(&p, {row, col});
        UNROLLED (i, ROWS) {
            if (row + i >= (int)p.rows) continue;
            if constexpr (ALIGNED) {
                in[i] = pack_at<T, WIDE>(x, i, 0);
            } else {
                Vec<WIDE> values;
                UNROLLED (j, WIDE) values[j] = load<T, 1>(x, i, j)[0];
                in[i] = pack<T>(values);
            }
        }
    }
};

template <typename T, typename X>
struct Norm : Fetched<T> {
    static constexpr int BLOCKS_PER_SM = sizeof(X) == 2 ? 4 : 3;
    fl_norm_forward_problem p;

    FL_DEVICE int format(int) const { return FL_E4M3; }

    template <int ROWS>
    FL_DEVICE void fetch(int row, int col, Pack<T, WIDE> (&in)[ROWS]) const {
        Pack<X, WIDE> x[ROWS];
        float2 stats[ROWS];
        UNROLLED (i, ROWS) {
            const int inside = min(row + i, (int)p.rows - 1);
            x[i] = pack_at<X, WIDE>(p.x, inside, col), stats[i] = ((const float2 *)p.stats)[inside];
        }
        const Vec<WIDE> gain = load_gain<WIDE>(p.weight, p.weight_offset, col);
        UNROLLED (i, ROWS) {
            Vec<WIDE> n = unpack(x[i]);
            UNROLLED (j, WIDE) n[j] = (n[j] - stats[i].x) * stats[i].y;
            if (row + i < (int)p.rows) in[i] = pack<T>(affine<X>(p, col, n, gain));
        }
    }
};

// y; and in the backward pass, dgate and any dup.
template <typename T, int FUNCTION, bool BACKWARD>
struct Activation {
    static constexpr int RESULTS = BACKWARD ? 3 : 1, BLOCKS_PER_SM = BACKWARD ? 2 : 3;
    struct Inputs {
        Pack<T, WIDE> gate, up, dy;
    };
    fl_activation_problem p;

    FL_DEVICE int results() const { return BACKWARD ? 2 + (p.up.data != nullptr) : 1; }
    FL_DEVICE int format(int result) const { return result ? FL_E5M2 : FL_E4M3; }

    template <int ROWS>
    FL_DEVICE void fetch(int row, int col, Inputs (&in)[ROWS]) const {
        UNROLLED (i, ROWS) {
            if (row + i >= (int)p.rows) continue;
            in[i].gate = pack_at<T, WIDE>(p.gate, row + i, col);
            if (p.up.data) in[i].up = pack_at<T, WIDE>(p.up, row + i, col);
            if (BACKWARD) in[i].dy = pack_at<T, WIDE>(p.dy, row + i, col);
        }
    }

    FL_DEVICE void make(Inputs in, Pack<T, WIDE> (&out)[RESULTS]) const {
        const auto made =
            gated_activation<T, FUNCTION>(unpack(in.gate), unpack(in.up), unpack(in.dy), p.up.data);
        out[0] = pack<T>(made.y);
        if constexpr (BACKWARD) out[1] = pack<T>(made.dgate), out[2] = pack<T>(made.dup);
    }

    FL_DEVICE void keep(int row, int col, const Pack<T, WIDE> (&out)[RESULTS]) const {
        const fl_rows floats[] = {p.y, p.dgate, p.dup};
        UNROLLED (i, RESULTS)
            if (floats[i].data) pack_at<T, WIDE>(floats[i], row, col) = out[i];
    }
};

// ---- The kernel ----

constexpr int MOST_TARGETS = 2;

struct Notes {
    int guesses[MOST_TARGETS];
    float largest[][MOST_TARGETS]; // of each block
};

struct Job {
    fl_fp8 targets[MOST_TARGETS]; // one with no scale is not wanted
    int rows, cols;
    Notes *notes;
    const fl_cast_record *record; // of a cast that is kept
};

FL_INLINE Job job_of(const fl_cast_problem &p) {
    return {{p.out, {}}, (int)p.rows, (int)p.cols, nullptr, p.record};
}

template <typename Source>
constexpr int TARGETS = Source::RESULTS > 1 ? 2 : 1;

// Calls visit(first row, first column) on each of the block's tiles.
template <typename Visit>
FL_DEVICE void for_each_tile(int rows, int cols, Visit visit) {
    const int across = (cols + TILE - 1) / TILE, tiles = across * ((rows + TILE - 1) / TILE);
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
        visit(tile / across * TILE, tile % across * TILE);
}

template <typename T, typename Source>
FL_DEVICE void guess_exponents(const Source &source, const Job &job, int (&exponents)[TARGETS<Source>]) {
    Vec<TARGETS<Source>> negated; // so that a maximum finds the least
    UNROLLED (target, negated.SIZE) {
        const int parts = target ? source.results() - 1 : 1;
        const auto [row, col] =
            fl_sample_place(threadIdx.x / 32, threadIdx.x % 32, job.rows, parts * job.cols);
        typename Source::Inputs in[1] = {};
        Pack<T, WIDE> out[Source::RESULTS];
        source.fetch((int)row, (int)(col < job.cols ? col : col - job.cols), in);
        source.make(in[0], out);
        float largest = 0;
        measured(unpack(col < job.cols ? out[target] : out[Source::RESULTS - 1]), largest);
        negated[target] = -reduce_lanes(largest, 32, Max{});
    }
    negated = reduce_row(negated, Max{});
    UNROLLED (target, negated.SIZE) exponents[target] = fl_guessed_exponent(-negated[target]);
}

// Returns whether any is above its guess.
template <int COUNT>
FL_DEVICE bool settle_exponents(const Job &job, int (&exponents)[COUNT]) {
    Vec<COUNT> largest{};
    for (int block = threadIdx.x; block < gridDim.x; block += THREADS)
        UNROLLED (i, COUNT) largest[i] = fmaxf(largest[i], job.notes->largest[block][i]);
    UNROLLED (i, COUNT) exponents[i] = job.notes->guesses[i];
    largest = reduce_row(largest, Max{});
    bool has_risen = false;
    UNROLLED (i, COUNT) {
        if (!job.targets[i].scale) continue;
        const int needed = fl_needed_exponent(largest[i], job.targets[i].format);
        if (needed > exponents[i]) exponents[i] = needed, has_risen = true;
        if (thread_in_grid() == 0) *job.targets[i].scale = fl_power_of_two(exponents[i]);
    }
    return has_risen;
}

template <typename T, typename Source, int COUNT>
FL_DEVICE void cast_tile(const Source &source, const Job &job, int first_row, int first_col,
                         const int (&exponents)[COUNT], Vec<COUNT> &largest) {
    constexpr int RESULTS = Source::RESULTS;
    extern __shared__ Columns columns[];
    const int high = threadIdx.x / LANES, low = threadIdx.x % LANES, col = first_col + WIDE * low;
#pragma unroll 1
    for (int own_row = WIDE * high; own_row < WIDE * (high + 1) && col < job.cols; own_row += 4) {
        const int row = first_row + own_row;
        typename Source::Inputs in[4] = {};
        source.fetch(row, col, in);
        uint2 codes[RESULTS][4];
        UNROLLED (i, 4) {
            Pack<T, WIDE> out[RESULTS];
            source.make(in[i], out);
            if (row + i < job.rows) source.keep(row + i, col, out);
            UNROLLED (r, RESULTS) {
                if (r == source.results()) break;
                const Vec<WIDE> values = measured(unpack(out[r]), largest[r > 0]);
                codes[r][i] = encode(values, fl_power_of_two(-exponents[r > 0]), source.format(r));
                if (const fl_rows to = job.targets[r > 0].rows; to.data && row + i < job.rows)
                    codes_at(to, row + i, col + r / 2 * job.cols) = codes[r][i];
            }
        }
        UNROLLED (r, RESULTS)
            if (r < source.results() && job.targets[r > 0].transposed.data)
                columns[r].put(own_row, WIDE * low, codes[r]);
    }
    if (!job.targets[0].transposed.data && !job.targets[COUNT - 1].transposed.data) return;

    __syncthreads();
    UNROLLED (r, RESULTS) {
        const fl_rows to = job.targets[r > 0].transposed;
        if (r < source.results() && to.data)
            columns[r].flush(to, first_col + r / 2 * job.cols, first_row, job.cols - first_col);
    }
    __syncthreads();
}

template <typename T, typename Source>
__global__ void __launch_bounds__(THREADS, Source::BLOCKS_PER_SM)
    fp8_cast_kernel(const __grid_constant__ Source source, const __grid_constant__ Job job,
                    const bool again) {
    int exponents[TARGETS<Source>];
    follow_previous_kernel();
    if (job.record && job.record->is_current) return;
    if (!again)
        guess_exponents<T>(source, job, exponents);
    else if (!settle_exponents(job, exponents))
        return;

    Vec<TARGETS<Source>> largest{};
    for_each_tile(job.rows, job.cols,
                  [&](int row, int col) { cast_tile<T>(source, job, row, col, exponents, largest); });
    if (again) return;

    largest = reduce_row(largest, Max{});
    UNROLLED (i, largest.SIZE) {
        if (threadIdx.x == 0) job.notes->largest[blockIdx.x][i] = largest[i];
        if (thread_in_grid() == 0) job.notes->guesses[i] = exponents[i];
    }
}

// ---- Kept casts ----

// It reads the tiles as the cast does. The block that arrives last enters the sum in the record.
template <typename T, bool ALIGNED>
__global__ void __launch_bounds__(THREADS, Matrix<T, ALIGNED>::BLOCKS_PER_SM)
    fp8_fingerprint_kernel(const __grid_constant__ Matrix<T, ALIGNED> source) {
    constexpr int WORDS = sizeof(Pack<T, WIDE>) / sizeof(uint64_t);
    const int rows = (int)source.p.rows, cols = (int)source.p.cols;
    follow_previous_kernel();

    unsigned long long sum = 0;
    for_each_tile(rows, cols, [&](int tile_row, int tile_col) {
        const int first_row = tile_row + threadIdx.x / LANES * WIDE,
                  col = tile_col + threadIdx.x % LANES * WIDE;
#pragma unroll 1
        for (int row = first_row; row < first_row + WIDE && row < rows && col < cols; row += 4) {
            Pack<T, WIDE> in[4] = {};
            source.fetch(row, col, in);
            UNROLLED (i, 4) {
                const uint64_t first = ((uint64_t)(row + i) * (cols / WIDE) + col / WIDE) * WORDS;
                UNROLLED (j, WORDS)
                    sum += fl_fingerprint_term((uint64_t)in[i].words[2 * j + 1] << 32 | in[i].words[2 * j],
                                               first + j);
            }
        }
    });

    __shared__ unsigned long long of_warp[THREADS / 32];
    UNROLLED (step, 5) sum += __shfl_xor_sync(ALL_LANES, sum, 1 << step);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x) return;
    UNROLLED (warp, THREADS / 32 - 1) sum += of_warp[warp + 1];

    fl_cast_record *const record = source.p.record;
    unsigned long long *const total = (unsigned long long *)&record->sum;
    atomicAdd(total, sum);
    __threadfence();
    if (atomicInc(&record->arrived, gridDim.x - 1) < gridDim.x - 1) return; // the last wraps it to zero
    __threadfence();
    fl_enter_fingerprint(record, atomicExch(total, 0));
}

// ---- Fused casts ----

template <typename T>
__global__ void __launch_bounds__(THREADS) fp8_guess_kernel(const __grid_constant__ Matrix<T, false> guide) {
    int guessed[1];
    follow_previous_kernel();
    guess_exponents<T>(guide, job_of(guide.p), guessed);
    if (threadIdx.x == 0) *guide.p.notes = {fl_guided_exponent(*guessed, guide.p.out.format), 0};
}

FL_DEVICE void transpose_tile(const fl_cast_problem &p, int first_row, int first_col) {
    extern __shared__ Columns columns[];
    const int row = threadIdx.x / LANES * WIDE, col = threadIdx.x % LANES * WIDE;
    uint2 codes[2][4] = {};
    UNROLLED (i, WIDE)
        if (first_row + row + i < p.rows && first_col + col < p.cols)
            codes[i / 4][i % 4] = codes_at(p.out.rows, first_row + row + i, first_col + col);
    UNROLLED (half, 2) columns->put(row + 4 * half, col, codes[half]);
    __syncthreads();
    columns->flush(p.out.transposed, first_col, first_row, (int)p.cols - first_col);
    __syncthreads();
}

// The matrix is there by now, and is cast anew if the guess does not stand.
template <typename T>
__global__ void __launch_bounds__(THREADS, Matrix<T, true>::BLOCKS_PER_SM)
    fp8_finish_kernel(const __grid_constant__ Matrix<T, true> source, const __grid_constant__ Job job) {
    const fl_cast_problem &p = source.p;
    int exponent[1];
    follow_previous_kernel();
    const auto [guided, largest] = *p.notes;
    guess_exponents<T>(source, job, exponent);
    *exponent =
        fl_settled_exponent(guided, *exponent, fl_needed_exponent(__uint_as_float(largest), p.out.format));
    if (thread_in_grid() == 0) *p.out.scale = fl_power_of_two(*exponent);

    Vec<1> unused{};
    if (*exponent != guided)
        for_each_tile(job.rows, job.cols,
                      [&](int row, int col) { cast_tile<T>(source, job, row, col, exponent, unused); });
    else if (p.out.transposed.data)
        for_each_tile(job.rows, job.cols, [&](int row, int col) { transpose_tile(p, row, col); });
}

// ---- Launches ----

// As many blocks as run at once, with equal shares.
template <typename Source>
Grid grid_for(const fl_call *call, const Job &job) {
    const int64_t tiles = fl_ceil_div(job.rows, TILE) * fl_ceil_div(job.cols, TILE);
    const int64_t rounds = fl_ceil_div(tiles, gpu_of(call).sm_count * Source::BLOCKS_PER_SM);
    return {fl_ceil_div(tiles, rounds), dim3(THREADS), Source::RESULTS * sizeof(Columns), EARLY};
}

template <typename T, typename Source>
fl_status run(const fl_call *call, const Source &source, Job job) {
    const Grid grid = grid_for<Source>(call, job);
    const size_t bytes = sizeof(Notes) + grid.blocks * sizeof *job.notes->largest;
    FL_TRY(fl_reserve(call, 1, &bytes, (void **)&job.notes));
    FL_TRY(launch(call, fp8_cast_kernel<T, Source>, grid, source, job, false));
    return launch(call, fp8_cast_kernel<T, Source>, grid, source, job, true);
}

template <typename T, bool ALIGNED>
fl_status run_matrix(const fl_call *call, const fl_cast_problem &p) {
    const Matrix<T, ALIGNED> source = {{}, p};
    const Grid grid = {grid_for<decltype(source)>(call, job_of(p)).blocks, dim3(THREADS), 0, EARLY};
    if (p.record && !call->arena->dry_run)
        FL_TRY(launch(call, fp8_fingerprint_kernel<T, ALIGNED>, grid, source));
    return run<T>(call, source, job_of(p));
}

template <typename T>
fl_status finish_fused(const fl_call *call, const fl_cast_problem &p) {
    FL_TRY(fl_reserve(call, 0, nullptr, nullptr));
    return launch(call, fp8_finish_kernel<T>, grid_for<Matrix<T, true>>(call, job_of(p)),
                  Matrix<T, true>{{}, p}, job_of(p));
}

template <typename T, int FUNCTION>
fl_status run_activation(const fl_call *call, const fl_cast_activation_problem &p) {
    const Job job = {{p.y, p.dprojected}, (int)p.activation.rows, (int)p.activation.cols, nullptr, nullptr};
    return p.activation.dy.data ? run<T>(call, Activation<T, FUNCTION, true>{p.activation}, job)
                                : run<T>(call, Activation<T, FUNCTION, false>{p.activation}, job);
}

} // namespace

fl_status begin_fp8_cast(const fl_call *call, const fl_cast_problem *p) {
    return with_type(p->parts[0].in.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(call, fp8_guess_kernel<T>, {1, dim3(THREADS), 0, EARLY}, Matrix<T, false>{{}, *p});
    });
}

fl_status cast_to_fp8(const fl_call *call, const fl_cast_problem *p) {
    bool aligned = true;
    for (int i = 0; i < p->count; i++) aligned &= is_aligned(p->parts[i].in);
    return with_type(p->parts[0].in.dtype, [&](auto type) {
        using T = decltype(type);
        if (p->notes) return finish_fused<T>(call, *p);
        return aligned ? run_matrix<T, true>(call, *p) : run_matrix<T, false>(call, *p);
    });
}

// A tile holds only part of each row, so the stats come from a pass of their own.
fl_status norm_to_fp8(const fl_call *call, const fl_cast_norm_problem *p) {
    fl_norm_forward_problem only_stats = p->norm;
    only_stats.weight = {};
    if (!p->has_stats && !call->arena->dry_run) FL_TRY(norm_forward(call, &only_stats));
    const Job job = {{p->y, {}}, (int)p->norm.rows, (int)p->norm.width, nullptr, nullptr};
    return with_half_type(p->norm.y.dtype, [&](auto type) {
        using T = decltype(type);
        return p->norm.x.dtype == FL_FLOAT32 ? run<T>(call, Norm<T, float>{{}, p->norm}, job)
                                             : run<T>(call, Norm<T, T>{{}, p->norm}, job);
    });
}

fl_status activate_to_fp8(const fl_call *call, const fl_cast_activation_problem *p) {
    return with_half_type(p->activation.gate.dtype, [&](auto type) {
        using T = decltype(type);
        if (p->activation.function == FL_SILU) return run_activation<T, FL_SILU>(call, *p);
        if (p->activation.function == FL_GELU_TANH) return run_activation<T, FL_GELU_TANH>(call, *p);
        return run_activation<T, FL_GELU_ERF>(call, *p);
    });
}

} // namespace fl
