// Stands in for the compiler's header, so that the kernels for AVX-512 and AMX run unchanged on any CPU.
// Each operation is plain C after its pseudocode in Intel's manual, and aborts where the CPU would fault.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef float __m128 __attribute__((vector_size(16)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

#define OPERATION static __attribute__((noinline, unused, optimize("O2")))
#define RETURN_EACH(type, count, value)            \
    type result;                                   \
    for (int i = 0; i < count; i++) result[i] = value; \
    return result

static inline __attribute__((always_inline)) float widened(uint16_t half) {
    union { uint32_t bits; float value; } x = {half & 0x7f80 ? (uint32_t)half << 16 : 0};  // Subnormals are zeros.
    return x.value;
}

OPERATION uint16_t narrowed(float value) {
    union { float value; uint32_t bits; } x = {value};
    if (value != value) return x.bits >> 16 | 0x40;
    return x.bits & 0x7f800000 ? (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16 : x.bits >> 16 & 0x8000;
}

OPERATION __m512 _mm512_max_ps(__m512 a, __m512 b) { RETURN_EACH(__m512, 16, a[i] > b[i] ? a[i] : b[i]); }
OPERATION __m512 _mm512_min_ps(__m512 a, __m512 b) { RETURN_EACH(__m512, 16, a[i] < b[i] ? a[i] : b[i]); }
OPERATION __m128 _mm_loadu_ps(const float *x) { RETURN_EACH(__m128, 4, x[i]); }
OPERATION __m512 _mm512_broadcast_f32x4(__m128 x) { RETURN_EACH(__m512, 16, x[i % 4]); }
OPERATION __m512bh _mm512_cvtne2ps_pbh(__m512 a, __m512 b) {
    RETURN_EACH(__m512bh, 32, narrowed(i < 16 ? b[i] : a[i - 16]));
}

OPERATION void _mm512_mask_storeu_ps(void *target, uint16_t mask, __m512 x) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) ((float *)target)[i] = x[i];
}

OPERATION __m512i _mm512_permutexvar_epi16(__m512i index, __m512i x) {
    __m512bh result;
    for (int i = 0; i < 32; i++) result[i] = ((__m512bh)x)[((__m512bh)index)[i] & 31];
    return (__m512i)result;
}

OPERATION __m512i _mm512_permutex2var_epi32(__m512i a, __m512i index, __m512i b) {
    RETURN_EACH(__m512i, 16, index[i] & 16 ? b[index[i] & 15] : a[index[i] & 15]);
}

OPERATION __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    for (int i = 0; i < 32; i++) sum[i / 2] += widened(a[i]) * widened(b[i]);
    return sum;
}

OPERATION __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    for (int i = 0; i < 64; i++) sum[i / 4] += ((uint8_t *)&a)[i] * ((int8_t *)&b)[i];
    return sum;
}

// Each thread has its own tiles, which all the files of the library share.
typedef union {
    float floats[16][16];
    int32_t ints[16][16];
    uint16_t halves[16][32];
    uint8_t bytes[16][64];
} EmulatedTile;
__attribute__((weak)) __thread struct { int is_configured; EmulatedTile tiles[8]; } emulated;
// The tests count the products, and can spoil them.
__attribute__((weak, visibility("default"))) int tile_products, tiles_are_faulty;

OPERATION EmulatedTile *tile_numbered(int number) {
    if (!emulated.is_configured || number > 7) abort();
    return &emulated.tiles[number];
}

OPERATION void _tile_loadconfig(const void *config) {
    uint8_t wanted[64] = {1};  // This emulates palette 1 with eight whole tiles, and nothing else.
    for (int i = 0; i < 8; i++) wanted[16 + 2 * i] = 64, wanted[48 + i] = 16;
    if (memcmp(config, wanted, 64)) abort();
    memset(&emulated, 0, sizeof emulated);
    emulated.is_configured = 1;
}

OPERATION void _tile_release(void) { emulated.is_configured = 0; }
OPERATION void _tile_zero(int tile) { memset(tile_numbered(tile), 0, sizeof(EmulatedTile)); }

OPERATION void _tile_loadd(int tile, const void *base, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy(tile_numbered(tile)->bytes[row], (const char *)base + row * stride, 64);
}

OPERATION void _tile_stored(int tile, void *base, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy((char *)base + row * stride, tile_numbered(tile)->bytes[row], 64);
}

#define FOR_TERMS(per_word)                                                                   \
    EmulatedTile *c = tile_numbered(sums), *a = tile_numbered(left), *b = tile_numbered(right); \
    if (a == b || a == c || b == c) abort();                                                  \
    tile_products++;                                                                          \
    for (int m = 0; m < 16; m++)                                                              \
        for (int k = tiles_are_faulty; k < 16; k++)                                           \
            for (int j = 0; j < per_word; j++)                                                \
                for (int n = 0; n < 16; n++)

OPERATION void _tile_dpbf16ps(int sums, int left, int right) {
    FOR_TERMS(2) c->floats[m][n] += widened(a->halves[m][2 * k + j]) * widened(b->halves[k][2 * n + j]);
}

OPERATION void _tile_dpbsud(int sums, int left, int right) {
    FOR_TERMS(4) c->ints[m][n] += (int8_t)a->bytes[m][4 * k + j] * b->bytes[k][4 * n + j];
}
