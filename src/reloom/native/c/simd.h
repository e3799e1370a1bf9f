// All that differs between instruction sets. The other files use the compiler's vector types.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

// A product keeps the sums of TILE_STRIPS strips in registers, or at most of MOST_STRIPS.
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TILE_STRIPS = 4, MOST_STRIPS = 4, REGISTERS = 32 };
#define X86(name) _mm512_##name
typedef __m512i Bits;
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, TILE_STRIPS = 2, MOST_STRIPS = 3, REGISTERS = 16 };
#define X86(name) _mm256_##name
typedef __m256i Bits;
#else
#include <arm_neon.h>
enum { LANES = 4, TILE_STRIPS = 4, MOST_STRIPS = 4, REGISTERS = 32 };
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats pick(Ints where, Floats yes, Floats no) {
    return (Floats)((where & (Ints)yes) | (~where & (Ints)no));
}

// Both give NaN where `x` is NaN.
#ifdef X86
INLINE Floats at_least(Floats x, Floats limit) { return X86(max_ps)(limit, x); }
INLINE Floats at_most(Floats x, Floats limit) { return X86(min_ps)(limit, x); }
#else
INLINE Floats at_least(Floats x, Floats limit) { return vmaxq_f32(x, limit); }
INLINE Floats at_most(Floats x, Floats limit) { return vminq_f32(x, limit); }
#endif

// Four consecutive values, over and over.
INLINE Floats splat_four(const float *x) {
#if defined(__AVX512F__)
    return _mm512_broadcast_f32x4(_mm_loadu_ps(x));
#elif defined(__AVX2__)
    return _mm256_broadcast_ps((const __m128 *)x);
#else
    return vld1q_f32(x);
#endif
}

#define FOR_LANES(lane) _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++)

// Exchanges the vectors and the lanes of LANES vectors.
INLINE void transpose(Words *square) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __m256 pairs[LANES], fours[LANES];
    FOR_LANES(i) {
        __m256 a = (__m256)square[i & 6], b = (__m256)square[i | 1];
        pairs[i] = i & 1 ? _mm256_unpackhi_ps(a, b) : _mm256_unpacklo_ps(a, b);
    }
    FOR_LANES(i) {
        __m256 a = pairs[(i & 4) + (i >> 1 & 1)], b = pairs[(i & 4) + (i >> 1 & 1) + 2];
        fours[i] = i & 1 ? _mm256_shuffle_ps(a, b, 0xee) : _mm256_shuffle_ps(a, b, 0x44);
    }
    FOR_LANES(i) {
        __m256 a = fours[i & 3], b = fours[i | 4];
        square[i] = (Words)(i & 4 ? _mm256_permute2f128_ps(a, b, 0x31) : _mm256_permute2f128_ps(a, b, 0x20));
    }
#else
    _Pragma("GCC unroll 4") for (int size = LANES; size > 1; size /= 2) {
        Words zipped[LANES];
        FOR_LANES(i) {
            Words a = square[i / 2], b = square[i / 2 + LANES / 2];
#ifdef X86
            Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
            zipped[i] = (Words)_mm512_permutex2var_epi32((Bits)a, (Bits)(low + 8 * (i & 1)), (Bits)b);
#else
            zipped[i] = i & 1 ? vzip2q_u32(a, b) : vzip1q_u32(a, b);
#endif
        }
        FOR_LANES(i) square[i] = zipped[i];
    }
#endif
}

// Writes lanes [from, to) alone: another thread may own the others.
INLINE void store_lanes(Floats *target, Floats x, int from, int to) {
#ifdef __AVX512F__
    _mm512_mask_storeu_ps(target, (1u << to) - (1u << from), x);
#else
    if (to - from == LANES) *target = x;
    else
        for (int lane = from; lane < to; lane++) ((float *)target)[lane] = x[lane];
#endif
}

// Intel's vector instruction for bfloat16 is slower than float32, so Intel gains only with AMX.
INLINE int has_fast_bfloat16(void) {
#if defined(__AMX_TILE__) || defined(__ARM_FEATURE_MATMUL_INT8)
    return 1;
#elif defined(__AVX512BF16__)
    return !__builtin_cpu_is("intel");
#else
    return 0;
#endif
}

// These round to the nearest bfloat16, ties to even. A word of `pair_lanes` holds one lane of each operand.
#ifdef __AVX512BF16__
INLINE Words pair_neighbours(Floats first, Floats second) { return (Words)_mm512_cvtne2ps_pbh(second, first); }
INLINE Words pair_lanes(Floats low, Floats high) {
    Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Words)_mm512_permutexvar_epi16((Bits)(lanes | (lanes + 16) << 16), (Bits)pair_neighbours(low, high));
}
#else
INLINE Words to_bfloat16(Floats x) {
    Words bits = (Words)x;
    return (Words)pick(x == x, (Floats)(bits + 0x7fff + (bits >> 16 & 1)), splat(__builtin_nanf(""))) & 0xffff0000;
}
INLINE Words pair_lanes(Floats low, Floats high) { return to_bfloat16(low) >> 16 | to_bfloat16(high); }
#endif

#ifdef __AVX512BF16__
INLINE Floats dot_bfloat16(Floats sum, Words x, Words w) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w);
}
#else
INLINE Floats dot_bfloat16(Floats sum, Words x, Words w) {
    sum += (Floats)(x << 16) * (Floats)(w << 16);
    return sum + (Floats)(x & 0xffff0000) * (Floats)(w & 0xffff0000);
}
#endif

// Weights are within +-127. So are inputs, before INT8_ZERO is added to them.
#if defined(__AVX512VNNI__)
enum { INT8_ZERO = 128 };
INLINE Ints dot_int8(Ints sum, Words x, Words w) {
#ifdef EMULATED
    return (Ints)_mm512_dpbusd_epi32((Bits)sum, (Bits)x, (Bits)w);
#else
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));  // GCC 12 copies the intrinsic's sum twice.
    return sum;
#endif
}
#elif defined(X86)
enum { INT8_ZERO = 128 };
// Each pair's sum must fit 16 bits, so kernels/operands.py keeps the sum of two neighbouring weights within +-128.
INLINE Ints dot_int8(Ints sum, Words x, Words w) {
    return sum + (Ints)X86(madd_epi16)(X86(maddubs_epi16)((Bits)x, (Bits)w), X86(set1_epi16)(1));
}
#else
enum { INT8_ZERO = 0 };
INLINE Ints dot_int8(Ints sum, Words x, Words w) {
    int8x16_t a = (int8x16_t)x, b = (int8x16_t)w;
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, a, b);
#else
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}
#endif
