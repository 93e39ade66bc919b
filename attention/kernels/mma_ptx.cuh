// The PTX instructions that mma.cu is written in. NVRTC comes without CUDA's headers, so nothing is included.

#ifndef MMA_PTX_CUH
#define MMA_PTX_CUH

typedef unsigned int u32;
typedef long long i64;
#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for

constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

INLINE void copy_16_bytes(u32 shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

// Waits for this thread's copies, then for every thread of the program.
INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Four matrices of 8 rows by 16 bytes. Each lane names one row.
INLINE void load_matrices(u32 (&to)[4], u32 shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared) : "memory");
}

// c += a b, where a is 16 rows of 32 bytes and b is 8 columns of 32 bytes.
#define MMA(name, shape_and_types)                                                                             \
    INLINE void name(u32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                                         \
        asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                                   \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                   \
    }
#define MMA_INTO_FP16(name, shape_and_types)                                                      \
    INLINE void name(u32 (&c)[2], const u32 (&a)[4], u32 b0, u32 b1) {                            \
        asm("mma.sync.aligned." shape_and_types " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
            : "+r"(c[0]), "+r"(c[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
    }
MMA(mma_s8, "m16n8k32.row.col.s32.s8.s8.s32")
MMA(mma_u8, "m16n8k32.row.col.s32.u8.u8.s32")
MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_fp16, "m16n8k16.row.col.f32.f16.f16.f32")
MMA_INTO_FP16(mma_fp16, "m16n8k16.row.col.f16.f16.f16.f16")
MMA_INTO_FP16(mma_fp8, "m16n8k32.row.col.f16.e4m3.e4m3.f16")

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float reciprocal(float x) {
    asm("rcp.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float max_keeping_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE u32 to_fp16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE u32 to_bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE float2 from_fp16_pair(u32 pair) {
    float2 x;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(x.x), "=f"(x.y) : "r"(pair));
    return x;
}

INLINE float2 from_bf16_pair(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }

INLINE u32 add_fp16_pairs(u32 a, u32 b) {
    asm("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE u32 add_bytes(u32 bytes, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(bytes));
    return sum;
}

// Rounded and saturated. From sm86 on, ptxas makes two instructions of these six.
#define TO_BYTES(name, type)                                                                                    \
    INLINE u32 name(float a, float b, float c, float d) {                                                       \
        u32 bytes;                                                                                              \
        asm("{ .reg .b32 a, b, c, d, high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3;" \
            " cvt.rni.s32.f32 d, %4; cvt.pack.sat." type ".s32.b32 high, d, c, 0;"                              \
            " cvt.pack.sat." type ".s32.b32 %0, b, a, high; }"                                                  \
            : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d));                                                    \
        return bytes;                                                                                           \
    }
TO_BYTES(to_u8, "u8")
TO_BYTES(to_s8, "s8")

INLINE u32 fp8_byte(float x) {
    unsigned short bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(bytes) : "f"(x));
    return bytes;
}

#endif
