// Tells whether some Python objects are still as ../../kernels/watch_list.py recorded them. The caller holds the GIL.
// Python's two functions are handed in, so that this needs none of its headers.
#include <stdatomic.h>
#include <stdint.h>

// With a key, a dict holds `expected` under it. With SIZE it has so many items, and with WORD `place` holds that word.
enum { SIZE = 1, WORD = 2, AHEAD = 48 };
typedef struct {
    void *place;
    intptr_t key, expected;
} Fact;

__attribute__((visibility("default"))) int reloom_facts_hold(
    const Fact *facts, int64_t count, intptr_t (*item_of)(void *, intptr_t), intptr_t (*size_of)(void *)
) {
    for (int64_t n = 0; n < count; n++) {
        const Fact *fact = facts + n;
        // The weights have pushed every object out of the cache since the last call.
        if (n + AHEAD < count) __builtin_prefetch(fact[AHEAD].place);
        intptr_t found = fact->key == WORD   ? *(intptr_t *)fact->place
                         : fact->key == SIZE ? size_of(fact->place)
                                             : item_of(fact->place, fact->key);
        if (found != fact->expected) return 0;
    }
    return 1;
}

// For ../../kernels/weight_changes.py. Stripe `n` is the lines of 64 bytes at `starts + n * steps`.
typedef struct {
    const int64_t *starts, *steps;
    int64_t lines, first, count;
    _Atomic uint64_t *sums;
    _Atomic int64_t taken;
} Stripes;
enum { TASK_LINES = 128 };

static void sum_stripes(void *shared) {
    typedef uint64_t Word __attribute__((aligned(1)));
    Stripes *job = shared;
    const int64_t *starts = job->starts, *steps = job->steps;
    const int64_t lines = job->lines, first = job->first, count = job->count;
    for (int64_t from; (from = atomic_fetch_add(&job->taken, TASK_LINES)) < lines;) {
        int64_t to = from + TASK_LINES < lines ? from + TASK_LINES : lines;
        for (int64_t n = first; n < first + count; n++) {
            uint64_t sum = 0;
            for (int64_t i = from; i < to; i++) __builtin_prefetch((const void *)(starts[i] + n * steps[i]));
            for (int64_t i = from; i < to; i++) {
                const Word *line = (const Word *)(starts[i] + n * steps[i]);
                // Each word counts by its place, so that a swap shows too.
                for (int word = 0; word < 8; word++) sum += line[word] * (2 * (uint64_t)(line + word) + 1);
            }
            job->sums[n - first] += sum;
        }
    }
}

// Adds stripes [first, first + count) to `sums`. Every line is on a page of its own, so threads share the waiting.
__attribute__((visibility("default"))) void reloom_sum_stripes(
    const int64_t *starts, const int64_t *steps, int64_t lines, int64_t first, int64_t count, _Atomic uint64_t *sums,
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned), int64_t threads
) {
    Stripes job = {starts, steps, lines, first, count, sums};
    if (lines > 2 * TASK_LINES) parallel(sum_stripes, &job, threads, 0);
    else sum_stripes(&job);
}
