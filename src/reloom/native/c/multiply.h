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
        for (int64_t end = least(k + block_depth, m->depth); k < end;) {
            if (m->lookahead) {
                UNROLLED for (int r = 0; r < rows; r++) __builtin_prefetch(scalars[r] + m->lookahead + k * fold);
            }
            for (int64_t stop = m->lookahead ? least(k + LINE_WORDS / fold, end) : end; k < stop; k++) {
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
        __asm__("" : "+r"(sums));  // or the compiler works out every address ahead, and spills them
        FOR_TILE(r, s) {
            if (r >= real_rows) continue;
            Floats *total = (Floats *)(sums + r * m->sum_row_step + s * m->sum_strip_step), value = sum[r][s];
            if (format == INT8) {
                const Floats *range = (const Floats *)(m->ranges + s * m->vector_strip_step) + 2 * block;
                int64_t own = (first_row + r) * m->blocks + block;
                value = __builtin_convertvector((Ints)value, Floats) * range[0] + range[1] * m->block_sums[own];
                value *= m->block_scales[own];
            }
            *total = m->accumulates || block ? *total + value : value;
        }
    }
}

INLINE void tiles(int format, int strips, const Multiplication *m) {
    int rows = strips * 2 > TILE_STRIPS ? 6 : MOST_ROWS;
    // With few registers, the emulated dot products need some for themselves.
    if (REGISTERS == 16 && (format == BFLOAT16 || format == INT8)) rows = strips == 3 ? 3 : 4;
    else if (REGISTERS == 16 && strips == 3) rows = 4;
    for (int64_t row = 0; row < m->rows; row += rows) tile(format, rows, strips, m, row);
}

INLINE void multiply(int format, const Multiplication *m) {
    if (m->strips == 1) tiles(format, 1, m);
    else if (m->strips == 2) tiles(format, 2, m);
    else if (m->strips == 3) tiles(format, 3, m);
    else if (MOST_STRIPS > 3) tiles(format, 4, m);
}
