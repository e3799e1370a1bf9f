// The one inner loop, behind both linear layers and attention: sums[row] = sum over k of scalars[row, k] * vectors[k].
#pragma once
#include "worker.h"

// Steps are in words.
typedef struct {
    int64_t rows, strips, depth;
    const void *scalars;
    int64_t scalar_row_step, scalar_depth_step;
    const void *vectors;
    int64_t vector_strip_step, vector_depth_step;
    float *sums;
    int64_t sum_row_step, sum_strip_step;
    int accumulates;    // adds to what `sums` holds
    int64_t lookahead;  // if not 0, the scalars this much further on are fetched from memory meanwhile
    const float *next;  // if not null, a panel of a transposed weight is fetched meanwhile
    int64_t next_row_step;
    // For int8: each block's scale and offset, laid out as `vectors` are; and each row's scale and sum in each block.
    const float *ranges, *block_scales, *block_sums;
    int64_t blocks;
} Multiplication;

// A format for float32 vectors that hold a quarter as many tokens, and four steps of the depth for each.
enum { FOLDED = INT8 + 1 };
// Sums start afresh after this many terms, because longer runs lose more to rounding.
enum { RUN_WORDS = 256 };
enum { MOST_ROWS = 8, LINE_WORDS = 16, BLOCK_WORDS = INT8_BLOCK / 4 };

#define UNROLLED _Pragma("GCC unroll 8")
#define FOR_TILE(r, s) UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int s = 0; s < strips; s++)

// The line of a transposed weight to fetch at this output. In bfloat16 a word takes two rows, so they take turns.
INLINE int64_t place_in_rows(int format, int64_t output, int64_t outputs) {
    if (format == FLOAT32) return output;
    return (output & LINE_WORDS ? outputs / 2 : 0) + (output >> 1 & -LINE_WORDS);
}

INLINE void fetch_next(int format, const Multiplication *m, int64_t row, int64_t k) {
    __builtin_prefetch(m->next + row * m->next_row_step + place_in_rows(format, k, m->next_row_step), 0, 2);
}

// Adds one block's sum to the total. In int8 the sum is of integers, and is scaled here.
INLINE void add_sum(int format, const Multiplication *m, float *row_sums, int64_t row, int64_t strip, int64_t block,
                    Floats value) {
    Floats *total = (Floats *)(row_sums + strip * m->sum_strip_step);
    if (format == INT8) {
        const Floats *range = (const Floats *)(m->ranges + strip * m->vector_strip_step) + 2 * block;
        int64_t own = row * m->blocks + block;
        value = __builtin_convertvector((Ints)value, Floats) * range[0] + range[1] * m->block_sums[own];
        value *= m->block_scales[own];
    }
    *total = m->accumulates || block ? *total + value : value;
}

#ifdef __ARM_FEATURE_MATMUL_INT8
// Arm's matrix instructions multiply two rows by two tokens, over two words. Returns the first word that is left.
INLINE int64_t add_squares(int format, int rows, int strips, const Multiplication *m, const uint32_t **scalars,
                           Floats sum[][MOST_STRIPS], int64_t k, int64_t end) {
    for (; k + 2 <= end; k += 2) {
        uint32x4_t w[MOST_ROWS / 2];
        UNROLLED for (int r = 0; r < rows; r += 2)
            w[r / 2] = vcombine_u32(vld1_u32(scalars[r] + k), vld1_u32(scalars[r + 1] + k));
        if (m->lookahead && k % LINE_WORDS == 0) {
            UNROLLED for (int r = 0; r < rows; r++) __builtin_prefetch(scalars[r] + m->lookahead + k);
        }
        UNROLLED for (int s = 0; s < strips; s++) {
            const uint32_t *x = (const uint32_t *)m->vectors + k * m->vector_depth_step + s * m->vector_strip_step;
            uint32x4x2_t tokens = vzipq_u32(vld1q_u32(x), vld1q_u32(x + m->vector_depth_step));
            UNROLLED for (int r = 0; r < rows; r++) {
                uint32x4_t a = w[r / 2], b = tokens.val[r % 2];
                sum[r][s] = format == INT8 ? (Floats)vmmlaq_s32((int32x4_t)sum[r][s], (int8x16_t)a, (int8x16_t)b)
                                           : (Floats)vbfmmlaq_f32(sum[r][s], (bfloat16x8_t)a, (bfloat16x8_t)b);
            }
        }
    }
    FOR_TILE(r, s) {  // Two squares become two rows.
        if (r % 2) continue;
        float64x2_t first = (float64x2_t)sum[r][s], second = (float64x2_t)sum[r + 1][s];
        sum[r][s] = (Floats)vzip1q_f64(first, second), sum[r + 1][s] = (Floats)vzip2q_f64(first, second);
    }
    return k;
}
#endif

// `format`, `rows` and `strips` are constants, so that `sum` lives in registers.
INLINE void tile(int format, int rows, int strips, const Multiplication *m, int64_t first_row) {
    int64_t real_rows = least(rows, m->rows - first_row);  // the others repeat the last, and are dropped
    const uint32_t *scalars[MOST_ROWS];
    UNROLLED for (int r = 0; r < rows; r++)
        scalars[r] = (const uint32_t *)m->scalars + (first_row + least(r, real_rows - 1)) * m->scalar_row_step;

    int64_t fold = format == FOLDED ? 4 : 1, block_depth = format == INT8 ? BLOCK_WORDS : RUN_WORDS;
    for (int64_t block = 0, k = 0; k < m->depth; block++) {
        Floats sum[MOST_ROWS][MOST_STRIPS];
        FOR_TILE(r, s) sum[r][s] = splat(0);
        int64_t end = least(k + block_depth, m->depth);
#ifdef __ARM_FEATURE_MATMUL_INT8
        if (format == BFLOAT16 || format == INT8) k = add_squares(format, rows, strips, m, scalars, sum, k, end);
#endif
        while (k < end) {
            if (m->next) {
                UNROLLED for (int r = 0; r < rows; r++) fetch_next(format, m, first_row + r, k);
            } else if (m->lookahead) {
                UNROLLED for (int r = 0; r < rows; r++) __builtin_prefetch(scalars[r] + m->lookahead + k * fold);
            }
            for (int64_t stop = m->lookahead || m->next ? least(k + LINE_WORDS / fold, end) : end; k < stop; k++) {
                const uint32_t *vectors = (const uint32_t *)m->vectors + k * m->vector_depth_step;
                Words x[MOST_STRIPS];
                UNROLLED for (int s = 0; s < strips; s++) x[s] = *(const Words *)(vectors + s * m->vector_strip_step);
                FOR_TILE(r, s) {
                    const uint32_t *w = scalars[r] + k * m->scalar_depth_step;
                    if (format == FLOAT32) sum[r][s] += (Floats)x[s] * *(const float *)w;
                    if (format == FOLDED) sum[r][s] += (Floats)x[s] * splat_four((const float *)w);
                    if (format == BFLOAT16) sum[r][s] = dot_bfloat16(sum[r][s], x[s], *w + (Words){0});
                    if (format == INT8) sum[r][s] = (Floats)dot_int8((Ints)sum[r][s], x[s], *w + (Words){0});
                }
            }
        }
        float *sums = m->sums + first_row * m->sum_row_step;
        __asm__("" : "+r"(sums));  // Otherwise the compiler works out every address ahead, and spills them.
        FOR_TILE(r, s)
            if (r < real_rows) add_sum(format, m, sums + r * m->sum_row_step, first_row + r, s, block, sum[r][s]);
    }
}

INLINE void tiles(int format, int strips, const Multiplication *m) {
    int rows = strips * 2 > TILE_STRIPS ? 6 : MOST_ROWS;
    // With few registers, the emulated dot products need some for themselves.
    if (REGISTERS == 16 && (format == BFLOAT16 || format == INT8)) rows = strips == 3 ? 3 : 4;
    else if (REGISTERS == 16 && strips == 3) rows = 4;
    for (int64_t row = 0; row < m->rows; row += rows) tile(format, rows, strips, m, row);
}

// A strip by itself is bound by loads, so an odd one joins a tile that has room for it.
INLINE int64_t tiles_of(int64_t strips) {
    return MOST_STRIPS > TILE_STRIPS && strips > 1 ? strips / TILE_STRIPS : pieces(strips, TILE_STRIPS);
}

INLINE void multiply(int format, const Multiplication *m) {
    if (m->strips == 1) tiles(format, 1, m);
    else if (m->strips == 2) tiles(format, 2, m);
    else if (m->strips == 3) tiles(format, 3, m);
    else if (MOST_STRIPS > 3) tiles(format, 4, m);
}
