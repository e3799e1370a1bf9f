// Products on Intel's AMX. A tile is 16 rows of 16 words, so 16 rows of a weight are one operand as they lie, and
// 16 words of a strip are the other. tests/fusion/emulated/immintrin.h runs this code on any CPU.
#pragma once
#include "multiply.h"

#ifdef __AMX_TILE__
enum { HAS_AMX = 1, TILE = 16 };

// GCC's tile intrinsics do not declare the memory that they touch.
#define FENCE() __asm__ volatile("" ::: "memory")

// Each thread does this in each call, because oneDNN may have set the same thread's tiles otherwise.
INLINE void start_tiles(void) {
    static const _Alignas(64) struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1, .row_bytes = {[0 ... 7] = 4 * TILE}, .rows = {[0 ... 7] = TILE}};
    _tile_loadconfig(&config);
}

INLINE void end_tiles(void) { _tile_release(); }

// Tiles 0 to 3 hold the sums of up to two bands of rows (`tall`) for up to two strips (`wide`).
#define FOR_SUMS(action, sums, row_step, strip_step)                                    \
    do {                                                                                \
        FENCE();                                                                        \
        action(0, sums, 4 * (row_step));                                                \
        if (wide) action(1, sums + strip_step, 4 * (row_step));                         \
        if (tall) action(2, sums + TILE * row_step, 4 * (row_step));                    \
        if (tall && wide) action(3, sums + TILE * row_step + strip_step, 4 * (row_step)); \
        FENCE();                                                                        \
    } while (0)
#define CLEAR(tile, sums, step) _tile_zero(tile)
// Weights are signed bytes, and inputs unsigned ones.
#define DOT(sums, weights, inputs)                                \
    do {                                                          \
        if (format == INT8) _tile_dpbsud(sums, weights, inputs);  \
        else _tile_dpbf16ps(sums, weights, inputs);               \
    } while (0)

INLINE void add_products(int format, const Multiplication *m, int64_t row, int64_t strip, int tall, int wide,
                         int64_t k, int64_t end) {
    int64_t row_step = m->scalar_row_step, depth_step = m->vector_depth_step;
    for (; k < end; k += TILE) {
        const uint32_t *w = (const uint32_t *)m->scalars + row * row_step + k;
        const uint32_t *x = (const uint32_t *)m->vectors + strip * m->vector_strip_step + k * depth_step;
        _tile_loadd(4, w, 4 * row_step);
        _tile_loadd(6, x, 4 * depth_step);
        DOT(0, 4, 6);
        if (wide) {
            _tile_loadd(7, x + m->vector_strip_step, 4 * depth_step);
            DOT(1, 4, 7);
        }
        if (tall) {
            _tile_loadd(5, w + TILE * row_step, 4 * row_step);
            DOT(2, 5, 6);
            if (wide) DOT(3, 5, 7);
        }
        if (m->next && !strip)
            for (int r = 0; r < 2 * TILE; r++) fetch_next(format, m, row + r, k);
        if (m->lookahead && !strip)
            for (int r = 2 * TILE; r < 4 * TILE; r++) __builtin_prefetch(w + r * row_step, 0, 2);
    }
}

// A block's integer sums are scaled while the tiles work on the next block.
INLINE void int8_tiles(const Multiplication *m, int64_t row, int64_t strip, int tall, int wide, int64_t depth) {
    _Alignas(64) Ints exact[2][2 * TILE];
    const Multiplication own = *m;  // The fences would otherwise make the compiler read every field again.
    for (int64_t block = 0, k = 0; k <= depth; block++, k += BLOCK_WORDS) {
        if (k < depth) {
            FOR_SUMS(CLEAR, 0, 0, 0);
            add_products(INT8, &own, row, strip, tall, wide, k, k + BLOCK_WORDS);
        }
        for (int64_t s = 0; block && s <= wide; s++)
            for (int64_t r = 0, at = row; r < TILE << tall; r++, at++)
                add_sum(INT8, &own, own.sums + at * own.sum_row_step, at, strip + s, block - 1, (Floats)exact[s][r]);
        if (k < depth) FOR_SUMS(_tile_stored, (int32_t *)exact, LANES, 2 * TILE * LANES);
    }
}

// Leaves out the first rows and the first words. For int8, those words are whole blocks.
INLINE Multiplication rest_of(Multiplication m, int format, int64_t rows, int64_t words) {
    m.rows -= rows, m.depth -= words, m.accumulates |= words > 0;
    m.scalars = (const uint32_t *)m.scalars + rows * m.scalar_row_step + words;
    m.vectors = (const uint32_t *)m.vectors + words * m.vector_depth_step;
    m.sums += rows * m.sum_row_step;
    if (format == INT8) {
        int64_t skipped = rows * m.blocks + words / BLOCK_WORDS;
        m.ranges += 2 * LANES * (words / BLOCK_WORDS), m.block_scales += skipped, m.block_sums += skipped;
    }
    return m;
}

// The scalars of a row must lie side by side. What does not fill a tile is left to the vector code.
INLINE void multiply_rounded(int format, const Multiplication *m) {
    int64_t depth = m->depth - m->depth % (format == INT8 ? BLOCK_WORDS : TILE);
    int64_t rows = depth ? m->rows - m->rows % TILE : 0;
    for (int64_t row = 0; row < rows; row += 2 * TILE) {
        for (int64_t strip = 0; strip < m->strips; strip += 2) {
            int tall = row + TILE < rows, wide = strip + 1 < m->strips;
            if (format == INT8) {
                int8_tiles(m, row, strip, tall, wide, depth);
                continue;
            }
            float *sums = m->sums + row * m->sum_row_step + strip * m->sum_strip_step;
            if (m->accumulates) FOR_SUMS(_tile_loadd, sums, m->sum_row_step, m->sum_strip_step);
            else FOR_SUMS(CLEAR, 0, 0, 0);
            add_products(BFLOAT16, m, row, strip, tall, wide, 0, depth);
            FOR_SUMS(_tile_stored, sums, m->sum_row_step, m->sum_strip_step);
        }
    }
    Multiplication rests[] = {rest_of(*m, format, 0, depth), rest_of(*m, format, rows, 0)};
    rests[0].rows = rows;
    for (Multiplication *rest = rests; rest < rests + 2; rest++)
        if (rest->rows && rest->depth) multiply(format, rest);
}
#else
enum { HAS_AMX = 0 };
INLINE void start_tiles(void) {}
INLINE void end_tiles(void) {}
INLINE void multiply_rounded(int format, const Multiplication *m) { multiply(format, m); }
#endif
