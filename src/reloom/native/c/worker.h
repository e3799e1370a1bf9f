// One thread's view of a call, and how the threads share a step's work.
#pragma once
#include <stdatomic.h>

#include "program.h"
#include "simd.h"

// How many of one thread's own tasks are taken. Steps use the two counts in turn.
typedef struct {
    _Alignas(64) atomic_long taken[2];
} Queue;

typedef struct {
    Call *call;
    int64_t number, threads, turn, emptied;
    Queue *queues;
    Floats *workspace, *scratch;  // shared, and this thread's own
    // The part of the batch that is in the workspace.
    int64_t first_sequence, sequences, first_token, tokens, strips;
} Worker;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }

INLINE Floats *features(const Worker *worker, int64_t strip, int64_t first) {
    return worker->workspace + strip * worker->call->features + first;
}

INLINE int64_t start_of(const Call *call, int64_t sequence) {
    return call->starts ? call->starts[sequence] : sequence * call->length;
}

INLINE int64_t place_of(const Call *call, int64_t token) { return call->places ? call->places[token] : token; }

// One value of a bias or a gain.
INLINE float parameter(const Step *step, const void *values, int64_t index) {
    if (!step->halved) return ((const float *)values)[index];
    union { uint32_t bits; float value; } widened = {(uint32_t)((const uint16_t *)values)[index] << 16};
    return widened.value;
}

// The next of a step's `count` tasks, or ABSENT once every thread has finished them all.
int64_t next_task(Worker *worker, int64_t count);
#define FOR_TASKS(task, worker, count) for (int64_t task; (task = next_task(worker, count)) != ABSENT;)

void step_load(Worker *, const Step *), step_store(Worker *, const Step *);
void step_norm(Worker *, const Step *), step_rotate(Worker *, const Step *);
void step_convert(Worker *, const Step *), step_product(Worker *, const Step *);
void step_attend(Worker *, const Step *), step_embed(Worker *, const Step *);
void step_transposed_product(Worker *, const Step *);
// Applies all that follows the sums to outputs [first, end) of one strip.
void finish_product(const Step *, Floats *strip, int64_t first, int64_t end);
// In vectors, for each thread.
int64_t attention_scratch(const Call *call), product_scratch(const Call *call), transposed_scratch(void);
