// Tells whether some Python objects are still as ../../kernels/watch_list.py recorded them. The caller holds the GIL.
// Python's two functions are handed in, so that this needs none of its headers.
#include <stdint.h>

// With a key, a dict holds `expected` under it. With SIZE it has so many items, and with WORD `place` holds that word.
enum { SIZE = 1, WORD = 2, AHEAD = 12 };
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
