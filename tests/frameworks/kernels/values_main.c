// Runs each kernel of a conversion on seeded values of many shapes, and prints what it gives.
#include <stdio.h>
#include <stdlib.h>

#include "values.c"

static uint32_t next(void) {
    static uint64_t state;
    return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32;
}

// Each has an allocation of just its size, so that a sanitizer sees any access past its end.
static Matrix random_matrix(int kind, int64_t rows, int64_t columns) {
    Matrix made = {malloc(rows * columns * size_of(kind)), kind, columns * size_of(kind), 0, 0};
    for (int64_t n = 0; n < rows * columns; n++) {
        uint32_t sign = next() << 31, wide = sign | (100 + next() % 30) << 23 | next() >> 9;
        uint32_t word = kind == FLOAT32    ? wide
                        : kind == BFLOAT16 ? wide >> 16
                        : kind == FLOAT16  ? sign >> 16 | next() % 0x4400
                                           : sign >> 24 | next() % 0x7f;
        memcpy(made.start + n * size_of(kind), &word, size_of(kind));
    }
    return made;
}

static void show(int status, Matrix out, int64_t rows) {
    putchar(status);
    fwrite(out.start, out.stride, rows, stdout);
}

int main(void) {
    for (int trial = 0; trial < 300; trial++) {
        int64_t rows = 1 + next() % 20, columns = 1 + next() % 90, width = 1 + next() % 70, skip = next() % width;
        int from = trial % 3, to = trial / 3 % 3;
        Matrix in = random_matrix(from, rows, columns), out = random_matrix(to, rows, columns);
        Matrix sums = random_matrix(FLOAT32, rows, columns), codes = random_matrix(FLOAT8, rows, columns);
        Matrix scales = random_matrix(FLOAT32, rows, (skip + columns + width - 1) / width);
        for (float *each = (float *)scales.start; each < (float *)(scales.start + rows * scales.stride); each++)
            *each = (1 + next() % 999) / 1000.0f + 0.02f;
        scales.width = width, scales.skip = skip;
        show(reloom_cast(&out, &in, rows, columns), out, rows);
        show(reloom_add(&out, &sums, &in, rows, columns), out, rows);
        show(reloom_from_fp8(&out, &codes, &scales, rows, columns), out, rows);
        show(reloom_to_fp8(&codes, &in, &scales, (double[2]){0}, rows, columns), codes, rows);
        for (int64_t height = 1; height; height = height < rows ? rows : 0) {
            Matrix most = random_matrix(from, rows / height, (columns + width - 1) / width);
            most.width = width;
            show(reloom_peaks(&most, &in, height, rows, columns), most, rows / height);
        }
        putchar(reloom_compare(&in, &in, rows * in.stride));
        Matrix whole = random_matrix(from, rows, 8 * columns), back = random_matrix(to, rows, 8 * columns);
        Matrix nibbles = random_matrix(FLOAT32, rows, columns);
        Matrix by_vector = scales;
        by_vector.width *= 8, by_vector.skip *= 8, nibbles.kind = trial % 2;
        show(reloom_to_nibbles(&nibbles, &whole, &by_vector, (double[2]){0}, rows, 8 * columns), nibbles, rows);
        show(reloom_from_nibbles(&back, &nibbles, &by_vector, rows, 8 * columns), back, rows);
        Matrix turned = random_matrix(from, columns, rows);
        show(reloom_transpose(&turned, &in, rows, columns), turned, columns);
        Matrix terms[] = {in, turned, in, random_matrix(from, rows, columns)};
        double weights[] = {0.3f, -1.7f, 2, 0.01f}, *so_far = malloc(rows * columns * sizeof *so_far);
        reloom_weighted_sum(0, so_far, 0, terms, weights, 4, 1, rows * columns);
        int count = 1 + trial % 4;
        show(reloom_weighted_sum((float *)sums.start, 0, so_far, terms, weights, count, 0.3, rows * columns), sums, rows);
    }
}
