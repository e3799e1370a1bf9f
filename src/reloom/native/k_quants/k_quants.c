// Q4_K, Q5_K and Q6_K. The formats and the search for scales are ggml's (MIT licence, the ggml authors).
//
// The bytes must equal ggml's, so every sum adds in its order and no product is fused with a sum. The speed comes
// from giving each lane one group of a block. quant/k_quants.py does the same in NumPy.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EXPORTED __attribute__((visibility("default")))

enum { BLOCK = 256, LANES = 8 };
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats pick(Ints where, Floats yes, Floats no) {
    return (Floats)((where & (Ints)yes) | (~where & (Ints)no));
}
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

#ifdef __AVX2__
#include <immintrin.h>
INLINE Ints within(Ints x, int low, int high) {
    return (Ints)_mm256_min_epi32(_mm256_max_epi32((__m256i)x, _mm256_set1_epi32(low)), _mm256_set1_epi32(high));
}
INLINE uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE float from_half(uint16_t x) { return _cvtsh_ss(x); }
#else
INLINE Ints within(Ints x, int low, int high) {
    Ints below = x < low, above = x > high;
    return (below & low) | (above & high) | (~(below | above) & x);
}
typedef union { __fp16 value; uint16_t bits; } Half;
INLINE uint16_t to_half(float x) { return (Half){.value = x}.bits; }
INLINE float from_half(uint16_t x) { return (Half){.bits = x}.value; }
#endif

// Adding 1.5 x 2^23 leaves the nearest integer in the low bits. Past 2^22 the result is wrong just as ggml's is.
INLINE Ints nearest(Floats x) { return ((Ints)(x + 12582912.0f) & 0x7fffff) - 0x400000; }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats level(Floats x, int low, int high) { return as_floats(within(nearest(x), low, high)); }

INLINE void load_groups(Floats *x, const float *values, int size) {
    for (int i = 0; i < size; i++)
        for (int lane = 0; lane < LANES; lane++) x[i][lane] = values[lane * size + i];
}

INLINE float greatest(Floats x) {
    float most = 0;
    for (int lane = 0; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

// A group's values are about scale * level + offset. Its levels came from (value - origin) * inverse.
typedef struct { Floats scale, offset, origin, inverse; } Line;

INLINE Floats error_of(const Floats *x, const Floats *weights, const Floats *levels, Floats scale, Floats offset) {
    Floats error = {0};
    for (int i = 0; i < 32; i++) {
        Floats gap = scale * levels[i] + offset - x[i];
        error += weights[i] * (gap * gap);
    }
    return error;
}

// It tries ranges a little narrower and wider than the group's, and fits a line to the levels of each.
INLINE Line fit_lines(const Floats *x, int top, float first_step, int steps) {
    Floats weights[32], levels[32], spread = {0}, low = x[0], high = x[0], sum_w = {0}, sum_x = {0};
    for (int i = 0; i < 32; i++) spread += x[i] * x[i];
    for (int lane = 0; lane < LANES; lane++) spread[lane] = sqrtf(spread[lane] / 32);
    for (int i = 0; i < 32; i++) {
        weights[i] = spread + magnitude(x[i]);
        low = pick(x[i] < low, x[i], low), high = pick(x[i] > high, x[i], high);
        sum_w += weights[i], sum_x += weights[i] * x[i];
    }
    low = pick(low > 0, splat(0), low);
    Ints is_flat = high == low;
    Line best = {.offset = low, .origin = low, .inverse = (float)top / (high - low)};
    best.scale = 1.0f / best.inverse;
    for (int i = 0; i < 32; i++) levels[i] = level(best.inverse * (x[i] - low), 0, top);
    Floats least = error_of(x, weights, levels, best.scale, low);
    for (int step = 0; step <= steps; step++) {
        Floats origin = best.offset, inverse = (first_step + 0.1f * step + top) / (high - origin);
        Floats sum_l = {0}, sum_ll = {0}, sum_xl = {0};
        for (int i = 0; i < 32; i++) {
            Floats l = levels[i] = level(inverse * (x[i] - origin), 0, top), weighted = weights[i] * l;
            sum_l += weighted, sum_ll += weighted * l, sum_xl += weighted * x[i];
        }
        Floats determinant = sum_w * sum_ll - sum_l * sum_l;
        Floats scale = (sum_w * sum_xl - sum_x * sum_l) / determinant;
        Floats offset = (sum_ll * sum_x - sum_l * sum_xl) / determinant;
        scale = pick(offset > 0, sum_xl / sum_ll, scale), offset = pick(offset > 0, splat(0), offset);
        Floats error = error_of(x, weights, levels, scale, offset);
        Ints wins = (determinant > 0) & (error < least) & ~is_flat;
        least = pick(wins, error, least);
        best = (Line){pick(wins, scale, best.scale), pick(wins, offset, best.offset),
                      pick(wins, origin, best.origin), pick(wins, inverse, best.inverse)};
    }
    best.scale = pick(is_flat, splat(0), best.scale), best.inverse = pick(is_flat, splat(0), best.inverse);
    return best;
}

// It gives six bits for each of `x`, and stores the float16 that they multiply.
INLINE Ints six_bits(Floats x, uint8_t *unit_bytes, float *unit) {
    float most = greatest(x);
    uint16_t half = to_half(most / 63.0f);
    memcpy(unit_bytes, &half, 2);
    *unit = from_half(half);
    return within(nearest((most > 0 ? 63.0f / most : 0.0f) * x) & 255, 0, 63);
}

INLINE void with_offsets(const float *values, uint8_t *out, int top, float first_step, int steps) {
    Floats x[32];
    load_groups(x, values, 32);
    Line line = fit_lines(x, top, first_step, steps);
    float scale_unit, offset_unit;
    Ints scales = six_bits(line.scale, out, &scale_unit), offsets = six_bits(-line.offset, out + 2, &offset_unit);
    for (int j = 0; j < 4; j++) {
        out[4 + j] = scales[j] | scales[j + 4] >> 4 << 6;
        out[8 + j] = offsets[j] | offsets[j + 4] >> 4 << 6;
        out[12 + j] = (scales[j + 4] & 15) | (offsets[j + 4] & 15) << 4;
    }
    Floats scale = scale_unit * as_floats(scales), offset = offset_unit * as_floats(offsets);
    uint8_t *fifth_bits = out + 16, *nibbles = out + (top == 31 ? 48 : 16);
    for (int i = 0; i < 32; i++) {
        Floats exact = pick(scale == 0, line.inverse * (x[i] - line.origin), (x[i] + offset) / scale);
        Ints l = within(nearest(exact), 0, top);
        for (int pair = 0; pair < 4; pair++) nibbles[32 * pair + i] = (l[2 * pair] & 15) | l[2 * pair + 1] << 4;
        if (top == 31) {
            int bits = 0;
            for (int lane = 0; lane < LANES; lane++) bits |= l[lane] >> 4 << lane;
            fifth_bits[i] = bits;
        }
    }
}

// A group's values are about scale * level. Its levels came from value * inverse.
typedef struct { Floats scale, inverse; Ints is_empty; } Slope;

INLINE Slope fit_slopes(const Floats *x) {
    Floats peak = {0}, merit = {0};
    for (int i = 0; i < 16; i++) peak = pick(magnitude(x[i]) > magnitude(peak), x[i], peak);
    Slope best = {.is_empty = magnitude(peak) < 1e-15f};
    for (int trial = 0; trial < 19; trial++) {
        int step = !trial ? 0 : trial <= 9 ? trial - 10 : trial - 9;
        Floats inverse = -(32 + 0.1f * step) / peak, sum_xl = {0}, sum_ll = {0};
        for (int i = 0; i < 16; i++) {
            Floats l = level(inverse * x[i], -32, 31), weight = x[i] * x[i];
            sum_xl += weight * x[i] * l, sum_ll += weight * l * l;
        }
        Ints wins = trial ? (sum_ll > 0) & (sum_xl * sum_xl > merit * sum_ll) : ~(Ints){0};
        Floats scale = pick(sum_ll != 0, sum_xl / sum_ll, splat(0));
        best.scale = pick(wins, scale, best.scale), best.inverse = pick(wins, inverse, best.inverse);
        merit = pick(wins, scale * sum_xl, merit);
    }
    best.scale = pick(best.is_empty, splat(0), best.scale);
    return best;
}

INLINE void without_offsets(const float *values, uint8_t *out) {
    Floats x[2][16];
    Slope slopes[2];
    float peak = 0;
    for (int half = 0; half < 2; half++) {
        load_groups(x[half], values + 128 * half, 16);
        slopes[half] = fit_slopes(x[half]);
        for (int lane = 0; lane < LANES; lane++)
            if (fabsf(slopes[half].scale[lane]) > fabsf(peak)) peak = slopes[half].scale[lane];
    }
    if (fabsf(peak) < 1e-15f) {
        memset(out, 0, 210);
        return;
    }
    float inverse = -128.0f / peak;
    uint16_t unit = to_half(1 / inverse);
    memcpy(out + 208, &unit, 2);
    for (int half = 0; half < 2; half++) {
        Slope slope = slopes[half];
        Ints scales = within(nearest(inverse * slope.scale), INT32_MIN, 127);
        for (int lane = 0; lane < LANES; lane++) scales[lane] = (int8_t)(out[192 + 8 * half + lane] = scales[lane]);
        Floats scale = from_half(unit) * as_floats(scales);
        for (int i = 0; i < 16; i++) {
            Floats exact = pick(scale == 0, slope.inverse * x[half][i], x[half][i] / scale);
            Ints l = (within(nearest(exact), -32, 31) + 32) & ~((scale == 0) & slope.is_empty);
            for (int j = 0; j < 4; j++) out[64 * half + 16 * j + i] = (l[j] & 15) | l[j + 4] << 4;
            for (int j = 0; j < 2; j++)
                out[128 + 32 * half + 16 * j + i] =
                    l[j] >> 4 | l[j + 2] >> 4 << 2 | l[j + 4] >> 4 << 4 | l[j + 6] >> 4 << 6;
        }
    }
}

EXPORTED void reloom_q4_k(const float *values, uint8_t *out, int64_t blocks) {
    for (int64_t n = 0; n < blocks; n++) with_offsets(values + n * BLOCK, out + n * 144, 15, -1.0f, 20);
}

EXPORTED void reloom_q5_k(const float *values, uint8_t *out, int64_t blocks) {
    for (int64_t n = 0; n < blocks; n++) with_offsets(values + n * BLOCK, out + n * 176, 31, -0.5f, 15);
}

EXPORTED void reloom_q6_k(const float *values, uint8_t *out, int64_t blocks) {
    for (int64_t n = 0; n < blocks; n++) without_offsets(values + n * BLOCK, out + n * 210);
}
