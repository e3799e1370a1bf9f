// Prints the float32 GFLOP/s of multiply-adds that touch no memory, on all of OpenMP's threads.
#include <omp.h>
#include <stdio.h>

#ifdef __AVX512F__
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float Floats __attribute__((vector_size(BYTES)));
enum { SUMS = 12, ROUNDS = 10000000 };
volatile float seed = 0.5f;

int main(void) {
    double best = 1e9;
    for (int attempt = 0; attempt < 20; attempt++) {
        double start = omp_get_wtime();
#pragma omp parallel
        {
            Floats sums[SUMS], factor = seed - (Floats){0};
            for (int i = 0; i < SUMS; i++) sums[i] = factor * seed + (float)i;
            for (int round = 0; round < ROUNDS; round++)
#pragma GCC unroll 12
                for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
            for (int i = 0; i < SUMS; i++) seed = sums[i][0] / 2;
        }
        double seconds = omp_get_wtime() - start;
        best = seconds < best ? seconds : best;
    }
    printf("%.0f\n", 2.0 * SUMS * (BYTES / 4) * ROUNDS * omp_get_max_threads() / best / 1e9);
}
