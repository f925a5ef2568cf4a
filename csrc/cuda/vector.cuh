// What every kernel is written in: short vectors of floats, their stored forms, and sums across threads.
#pragma once

#include <type_traits>

#include "cuda/runtime/runtime.cuh"

#define FL_DEVICE __device__ __forceinline__
// Arrays stay in registers only if every index is a constant.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

namespace fl {

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int WIDE = 8; // elements that a thread moves at once where alignment allows; otherwise it moves one

template <int N>
struct Vec {
    static constexpr int SIZE = N;
    float v[N];
    FL_DEVICE float &operator[](int i) { return v[i]; }
    FL_DEVICE float operator[](int i) const { return v[i]; }
};

// N elements as they lie in memory. Whole words keep 16-bit pairs in one register each.
template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    uint32_t words[N * sizeof(T) / 4];
};

template <typename T>
struct Pack<T, 1> {
    T element;
};

// ---- Conversions ----

template <typename T>
FL_DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t word;
    if constexpr (std::is_same_v<T, half>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

template <typename T>
FL_DEVICE float2 unpack_pair(uint32_t word) {
    if constexpr (std::is_same_v<T, half>)
        return __half22float2(reinterpret_cast<const half2 &>(word));
    else
        return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

template <typename T, int N>
FL_DEVICE Pack<T, N> pack(Vec<N> x) {
    Pack<T, N> out;
    if constexpr (N == 1)
        out.element = T(x[0]);
    else if constexpr (sizeof(T) == 4)
        UNROLLED (i, N) out.words[i] = __float_as_uint(x[i]);
    else
        UNROLLED (i, N / 2) out.words[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
    return out;
}

template <typename T, int N>
FL_DEVICE Vec<N> unpack(Pack<T, N> x) {
    Vec<N> out;
    if constexpr (N == 1) {
        out[0] = float(x.element);
    } else if constexpr (sizeof(T) == 4) {
        UNROLLED (i, N) out[i] = __uint_as_float(x.words[i]);
    } else {
        UNROLLED (i, N / 2) {
            const float2 pair = unpack_pair<T>(x.words[i]);
            out[2 * i] = pair.x, out[2 * i + 1] = pair.y;
        }
    }
    return out;
}

template <typename T, int N>
FL_DEVICE Vec<N> rounded(Vec<N> x) {
    return unpack(pack<T>(x));
}

// Arithmetic on 16-bit pairs, with the one rounding that float32 and a conversion would give.
template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;

template <typename T>
FL_DEVICE Pack<T, WIDE> operator+(Pack<T, WIDE> a, Pack<T, WIDE> b) {
    UNROLLED (i, WIDE / 2) (Pair<T> &)a.words[i] = __hadd2_rn((Pair<T> &)a.words[i], (Pair<T> &)b.words[i]);
    return a;
}

template <typename T>
FL_DEVICE Pack<T, WIDE> operator*(Pack<T, WIDE> a, Pack<T, WIDE> b) {
    UNROLLED (i, WIDE / 2) (Pair<T> &)a.words[i] = __hmul2_rn((Pair<T> &)a.words[i], (Pair<T> &)b.words[i]);
    return a;
}

// ---- Memory ----

template <typename T, int N>
FL_DEVICE Pack<T, N> &pack_at(fl_rows x, int64_t row, int64_t col) {
    return *reinterpret_cast<Pack<T, N> *>((T *)x.data + row * x.stride + col);
}

template <typename T, int N>
FL_DEVICE Vec<N> load(fl_rows x, int64_t row, int64_t col) {
    return unpack(pack_at<T, N>(x, row, col));
}

template <typename T, int N>
FL_DEVICE void store(fl_rows x, int64_t row, int64_t col, Vec<N> values) {
    pack_at<T, N>(x, row, col) = pack<T>(values);
}

// How a helper stores its packs, unless it is given a CastingStore.
struct PlainStore {
    template <typename T, int N>
    FL_DEVICE void operator()(Pack<T, N> &to, Pack<T, N> values) const {
        to = values;
    }
};

// For 16-bit data that will not be touched again soon, and so is the first to leave the cache. A load that is
// not wanted gives anything.
template <typename T>
FL_DEVICE Pack<T, WIDE> load_streaming(const Pack<T, WIDE> *from, bool wanted) {
    Pack<T, WIDE> x;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                 : "l"(from), "r"((int)wanted));
    return x;
}

template <typename T>
FL_DEVICE void store_streaming(Pack<T, WIDE> *to, Pack<T, WIDE> x, bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(
            x.words[0]),
        "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]), "l"(to), "r"((int)wanted));
}

FL_DEVICE void prefetch_to_l2(const void *line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// For operands whose dtype is not worth an instantiation: the branch is uniform.
template <int N>
FL_DEVICE Vec<N> load_any(fl_rows x, int64_t row, int64_t col) {
    if (x.dtype == FL_BFLOAT16) return load<nv_bfloat16, N>(x, row, col);
    if (x.dtype == FL_FLOAT16) return load<half, N>(x, row, col);
    return load<float, N>(x, row, col);
}

template <int N>
FL_DEVICE void store_any(fl_rows x, int64_t row, int64_t col, Vec<N> values) {
    if (x.dtype == FL_BFLOAT16)
        store<nv_bfloat16>(x, row, col, values);
    else if (x.dtype == FL_FLOAT16)
        store<half>(x, row, col, values);
    else
        store<float>(x, row, col, values);
}

FL_DEVICE uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

// Starts copying 16 bytes to shared memory, or writing zeros there without reading `from`.
FL_DEVICE void copy_async(uint32_t to, const void *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0)
                 : "memory");
}

// Starts copying the first `bytes` of a word, and zeroes the rest.
FL_DEVICE void copy_word_async(void *to, const void *from, int bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
}

FL_DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies, and waits for all groups but the newest few.
FL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int NEWEST>
FL_DEVICE void wait_for_older_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
}

// Programmatic dependent launch. A kernel launched EARLY waits before it writes global memory, or reads what
// a recent kernel may have written. A decode step's kernels may admit the next one before that, and so run
// several ahead; and they may write early what no other kernel of the step touches.
FL_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FL_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

FL_DEVICE void follow_previous_kernel() { wait_for_previous_kernel(), admit_next_kernel(); }

FL_DEVICE int64_t thread_in_grid() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }

// ---- Arithmetic ----

FL_DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FL_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-FL_LOG2E * x)); }

// ---- Across threads ----

struct Sum {
    FL_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
    FL_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines each aligned group of `lanes` lanes, a power of two. Whole warps must call it.
template <typename Combine>
FL_DEVICE float reduce_lanes(float x, int lanes, Combine combine) {
    UNROLLED (step, 5)
        if (1 << step < lanes) x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1 << step));
    return x;
}

// The sum over this lane and those before it. Whole warps must call it.
FL_DEVICE int running_sum(int x) {
    UNROLLED (step, 5) {
        const int earlier = __shfl_up_sync(ALL_LANES, x, 1 << step);
        if (threadIdx.x % 32 >= 1 << step) x += earlier;
    }
    return x;
}

// Combines each element along threadIdx.x, in a fixed order, and gives every thread the result. blockDim.x is
// a power of two or a multiple of 32, and the whole block must call it.
template <int N, typename Combine = Sum>
FL_DEVICE Vec<N> reduce_row(Vec<N> x, Combine combine = {}) {
    UNROLLED (i, N) x[i] = reduce_lanes(x[i], blockDim.x, combine);
    if (blockDim.x <= 32) return x;

    __shared__ Vec<N> of_warp[32];
    const int warps = blockDim.x / 32;
    Vec<N> *row = of_warp + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) row[threadIdx.x / 32] = x;
    __syncthreads();
    x = row[0];
#pragma unroll 4
    for (int warp = 1; warp < warps; warp++)
        UNROLLED (i, N) x[i] = combine(x[i], row[warp][i]);
    __syncthreads();
    return x;
}

FL_DEVICE void report_fault(Fault *fault, Fault::Kind kind, int64_t value, int64_t limit) {
    fault->value = value, fault->limit = limit;
    __threadfence_system();
    fault->kind = kind;
}

} // namespace fl
