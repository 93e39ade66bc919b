// Stands in for a GPU under attention/kernels/mma.cu: CUDA's built-ins and mma_ptx.cuh, from the PTX manual's layouts.
// A program's threads are coroutines, which take turns wherever they wait for each other.
#define MMA_PTX_CUH
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

typedef unsigned int u32;
typedef long long i64;
#define INLINE inline
#define UNROLLED for
#define __global__
#define __shared__
#define __align__(bytes)
#define __launch_bounds__(...)
using std::max, std::min;

struct float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct { u32 x; } threadIdx, blockIdx;
constexpr u32 WHOLE_WARP = ~0u, MOST_THREADS = 256;
alignas(256) char shared[99 * 1024];

struct Copy { u32 to; const void* from; };
struct Thread { ucontext_t context; bool ended; std::vector<Copy> copies; u32 offered[8]; char stack[1 << 16]; };
struct Barrier { u32 waiting, round; };
static Thread threads[MOST_THREADS];
static Barrier of_warp[MOST_THREADS / 32], of_program;
static ucontext_t scheduler;
static u32 thread_count;

inline void wait_at(Barrier& barrier, u32 count) {
    const u32 round = barrier.round;
    if (++barrier.waiting == count) barrier = {0, round + 1};
    while (barrier.round == round) swapcontext(&threads[threadIdx.x].context, &scheduler);
}
inline void __syncwarp() { wait_at(of_warp[threadIdx.x / 32], 32); }

// Every lane offers some words, and then `read` may look at those of any lane.
template <class Read> void exchange(std::initializer_list<u32> words, Read read) {
    std::copy(words.begin(), words.end(), threads[threadIdx.x].offered);
    __syncwarp();
    read([](u32 lane, u32 word) { return threads[threadIdx.x / 32 * 32 + lane].offered[word]; });
    __syncwarp();
}
template <class T> T __shfl_xor_sync(u32, T x, u32 bits) {
    exchange({std::bit_cast<u32>(x)}, [&](auto of) { x = std::bit_cast<T>(of(threadIdx.x % 32 ^ bits, 0)); });
    return x;
}
inline bool __any_sync(u32, bool x) {
    exchange({x}, [&](auto of) { for (u32 lane = 0; lane < 32; lane++) x |= of(lane, 0); });
    return x;
}

inline float __uint_as_float(u32 x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
inline float __fmul_rn(float a, float b) { volatile float product = a * b; return product; }
inline float __fmaf_rd(float a, float b, float c) {
    const double exact = (double)a * b + c;
    return (float)exact > exact ? nextafterf(exact, -INFINITY) : exact;
}
inline float __saturatef(float x) { return x > 0 ? min(x, 1.0f) : 0; }
#define __log2f log2f
template <class T> T __ldg(const T* x) { return *x; }
inline u32 __cvta_generic_to_shared(const char* x) { return x - shared; }

// A copy spoils its target at once and arrives as late as it may, so that a missing wait shows.
inline void copy_16_bytes(u32 to, const void* from) {
    memset(shared + to, 0xFF, 16);
    threads[threadIdx.x].copies.push_back({to, from});
}
inline void await_copies() {
    for (const Copy& copy : threads[threadIdx.x].copies) memcpy(shared + copy.to, copy.from, 16);
    threads[threadIdx.x].copies.clear();
    wait_at(of_program, thread_count);
}
inline void load_matrices(u32 (&to)[4], u32 row) {
    const u32 lane = threadIdx.x % 32;
    exchange({row}, [&](auto of) {
        for (u32 i = 0; i < 4; i++) memcpy(to + i, shared + of(8 * i + lane / 4, 0) + lane % 4 * 4, 4);
    });
}

inline u32 fp16_bits(float x) { return std::bit_cast<unsigned short>((_Float16)x); }
inline u32 bf16_bits(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
inline double of_fp16(u32 x) { return std::bit_cast<_Float16>((unsigned short)x); }
inline double of_bf16(u32 x) { return __uint_as_float(x << 16); }
inline double of_s8(u32 x) { return (signed char)x; }
inline double of_u8(u32 x) { return x & 255; }
inline double of_fp8(u32 x) {
    if ((x & 127) == 127) return NAN;
    const double size = x & 120 ? (8 + (x & 7)) * double(1 << (x >> 3 & 15)) / 1024 : (x & 7) / 512.0;
    return x & 128 ? -size : size;
}

// This lane's four entries of a b.
template <int BITS, double (*DECODE)(u32)> void product(double (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 lane = threadIdx.x % 32;
    exchange({a[0], a[1], a[2], a[3], b0, b1}, [&](auto of) {
        for (u32 i = 0; i < 4; i++) for (u32 k = 0; k < 8; k++) {
            const u32 left = of(lane / 4 * 4 + k % 4, i / 2 + k / 4 * 2);
            const u32 right = of((lane % 4 * 2 + i % 2) * 4 + k % 4, 4 + k / 4);
            for (u32 shift = 0; shift < 32; shift += BITS) c[i] += DECODE(left >> shift) * DECODE(right >> shift);
        }
    });
}
inline u32 to_fp16_pair(float low, float high) { return fp16_bits(low) | fp16_bits(high) << 16; }
inline u32 to_bf16_pair(float low, float high) { return bf16_bits(low) | bf16_bits(high) << 16; }
inline float2 from_fp16_pair(u32 x) { return {(float)of_fp16(x), (float)of_fp16(x >> 16)}; }
inline float2 from_bf16_pair(u32 x) { return {(float)of_bf16(x), (float)of_bf16(x >> 16)}; }
#define MMA(name, bits, decode, count, sum)                                \
    inline void name(u32 (&c)[count], const u32 (&a)[4], u32 b0, u32 b1) { \
        double x[4] = {};                                                  \
        product<bits, decode>(x, a, b0, b1);                               \
        for (int i = 0; i < count; i++) c[i] = sum;                        \
    }
#define INTO_FP16_PAIR to_fp16_pair(of_fp16(c[i]) + x[2 * i], of_fp16(c[i] >> 16) + x[2 * i + 1])
MMA(mma_s8, 8, of_s8, 4, c[i] + (int)x[i])
MMA(mma_u8, 8, of_u8, 4, c[i] + (int)x[i])
MMA(mma_bf16, 16, of_bf16, 4, __float_as_uint(__uint_as_float(c[i]) + x[i]))
MMA(mma_fp16, 16, of_fp16, 4, __float_as_uint(__uint_as_float(c[i]) + x[i]))
MMA(mma_fp16, 16, of_fp16, 2, INTO_FP16_PAIR)
MMA(mma_fp8, 8, of_fp8, 2, INTO_FP16_PAIR)

inline float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float max_keeping_nan(float a, float b) { return a != a || a > b ? a : b; }
inline u32 add_fp16_pairs(u32 a, u32 b) {
    return to_fp16_pair(of_fp16(a) + of_fp16(b), of_fp16(a >> 16) + of_fp16(b >> 16));
}
inline u32 add_bytes(u32 x, u32 sum) { return sum + of_u8(x) + of_u8(x >> 8) + of_u8(x >> 16) + of_u8(x >> 24); }
inline u32 to_bytes(std::initializer_list<float> values, float lowest) {
    u32 bytes = 0;
    for (float x : values) bytes = bytes >> 8 | u32(x != x ? 0 : (int)std::clamp(rintf(x), lowest, lowest + 255)) << 24;
    return bytes;
}
inline u32 to_u8(float a, float b, float c, float d) { return to_bytes({a, b, c, d}, 0); }
inline u32 to_s8(float a, float b, float c, float d) { return to_bytes({a, b, c, d}, -128); }
inline u32 fp8_byte(float x) {
    u32 byte = x != x ? 127 : 0;
    while (byte < 126 && 2 * x > of_fp8(byte) + of_fp8(byte + 1)) byte++;
    return byte;
}

#include "mma.cu"

static Arguments arguments;
static void run_thread() { attend_mma(arguments), threads[threadIdx.x].ended = true; }

extern "C" void launch(u32 programs, const Arguments* given) {
    memcpy(&arguments, given, sizeof arguments), thread_count = THREADS;
    for (blockIdx.x = 0; blockIdx.x < programs; blockIdx.x++) {
        memset(shared, 0xFF, sizeof shared);
        for (Thread* each = threads; each < threads + THREADS; each++) {
            getcontext(&each->context);
            each->context.uc_stack = {.ss_sp = each->stack, .ss_size = sizeof each->stack};
            each->context.uc_link = &scheduler, each->ended = false;
            makecontext(&each->context, run_thread, 0);
        }
        while (!std::all_of(threads, threads + THREADS, [](Thread& each) { return each.ended; })) {
            for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)
                if (!threads[threadIdx.x].ended) swapcontext(&scheduler, &threads[threadIdx.x].context);
        }
    }
}
