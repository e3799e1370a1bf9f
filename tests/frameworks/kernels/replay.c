// Runs one recorded call of the kernels on two threads, and writes its memory back. See emulated.py.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
void GOMP_barrier(void);
int reloom_instruction_sets(void);

int main(int count, char **arguments) {
    if (count == 1) return printf("%d", reloom_instruction_sets()) < 0;
    // The image's size, the number of pointers in it, their offsets, then the image. It starts with the call.
    int64_t sizes[2];
    if (fread(sizes, 8, 2, stdin) != 2) return 1;
    int64_t *pointers = malloc(8 * sizes[1]);
    char *image = malloc(sizes[0]);
    if (fread(pointers, 8, sizes[1], stdin) + fread(image, 1, sizes[0], stdin) != sizes[0] + sizes[1]) return 1;
    for (int64_t i = 0; i < sizes[1]; i++) *(intptr_t *)(image + pointers[i]) += (intptr_t)image;

    Call *call = (Call *)image;
    call->parallel = GOMP_parallel, call->barrier = GOMP_barrier;
    call->thread_number = omp_get_thread_num, call->thread_count = omp_get_num_threads;
    int64_t bytes = (reloom_memory(call) + 63) / 64 * 64;
    call->memory = memset(aligned_alloc(64, bytes), 0xff, bytes);
    while (reloom_run(call)) {}
    return fwrite(image, 1, sizes[0], stdout) != sizes[0];
}
