// The entry points: one parallel region runs every step on every part of the batch.
#include "amx.h"

static void (*const STEPS[])(Worker *, const Step *) = {
    [LOAD] = step_load,       [STORE] = step_store,     [NORM] = step_norm,     [ROTATE] = step_rotate,
    [CONVERT] = step_convert, [PRODUCT] = step_product, [ATTEND] = step_attend, [EMBED] = step_embed,
    [TRANSPOSED_PRODUCT] = step_transposed_product,
};

// A thread takes its own share in order, which keeps its caches and prefetches useful. Then it helps the others.
int64_t next_task(Worker *worker, int64_t count) {
    for (; worker->emptied < worker->threads; worker->emptied++) {
        int64_t owner = (worker->number + worker->emptied) % worker->threads;
        int64_t first = count * owner / worker->threads, end = count * (owner + 1) / worker->threads;
        atomic_long *taken = &worker->queues[owner].taken[worker->turn];
        if (first + atomic_load_explicit(taken, memory_order_relaxed) >= end) continue;
        int64_t task = first + atomic_fetch_add_explicit(taken, 1, memory_order_relaxed);
        if (task < end) return task;
    }
    worker->emptied = 0;
    worker->turn ^= 1;
    atomic_store_explicit(&worker->queues[worker->number].taken[worker->turn], 0, memory_order_relaxed);
    worker->call->barrier();
    return ABSENT;
}

static int64_t workspace_vectors(const Call *call) { return pieces(call->capacity, LANES) * call->features; }
static int64_t scratch_vectors(const Call *call) {
    return most(most(attention_scratch(call), product_scratch(call)), transposed_scratch());
}

static int64_t multiplications(const Worker *worker, const Step *step) {
    int64_t outputs = step->kind == PRODUCT || step->kind == TRANSPOSED_PRODUCT ? step->outputs : 0;
    if (step->kind == ATTEND) outputs = 2 * step->heads * worker->call->longest;
    return worker->strips * LANES * step->width * outputs;
}

// Every step ends in a barrier, so all threads have read where to start before one writes where they stopped.
static void work(void *shared) {
    Call *call = shared;
    Worker worker = {.call = call, .number = call->thread_number(), .threads = call->thread_count()};
    worker.queues = (Queue *)call->memory;
    worker.workspace = (Floats *)(worker.queues + call->threads);
    worker.scratch = worker.workspace + workspace_vectors(call) + worker.number * scratch_vectors(call);
    int64_t first = call->next_sequence, step = call->next_step;
    start_tiles();
    for (int64_t done = 0; first < call->sequences && done <= call->pause_after;) {
        int64_t end = first;
        worker.first_token = start_of(call, first);
        while (end < call->sequences && start_of(call, end + 1) - worker.first_token <= call->capacity) end++;
        worker.first_sequence = first;
        worker.sequences = end - first;
        worker.tokens = start_of(call, end) - worker.first_token;
        worker.strips = pieces(worker.tokens, LANES);
        for (; step < call->step_count && done <= call->pause_after; step++) {
            STEPS[call->steps[step].kind](&worker, &call->steps[step]);
            done += multiplications(&worker, &call->steps[step]);
        }
        if (step == call->step_count) first = end, step = 0;
    }
    end_tiles();
    if (worker.number == 0) call->next_sequence = first, call->next_step = step;
}

__attribute__((visibility("default"))) int64_t reloom_memory(const Call *call) {
    int64_t vectors = workspace_vectors(call) + call->threads * scratch_vectors(call);
    return call->threads * sizeof(Queue) + vectors * sizeof(Floats);
}

__attribute__((visibility("default"))) int64_t reloom_run(Call *call) {
    memset(call->memory, 0, call->threads * sizeof(Queue));
    call->parallel(work, call, call->threads, 0);
    return call->next_sequence < call->sequences;
}

__attribute__((visibility("default"))) int reloom_has_fast_bfloat16(void) { return has_fast_bfloat16(); }

__attribute__((visibility("default"))) int reloom_is_amd(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd") != 0;
#else
    return 0;
#endif
}
