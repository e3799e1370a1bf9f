// Rounds a product's input to bfloat16 or int8, and packs consecutive features into words.
#include "functions.h"
#include "worker.h"

// x = scale * byte + offset, for each token. Past `count`, the weights are zeros.
INLINE void to_int8(const Floats *x, int64_t count, Words *words, Floats *scale, Floats *offset) {
    Floats low = x[0], high = x[0], poison = {0};
    for (int64_t i = 0; i < count; i += 2) {
        Floats a = x[i], b = x[least(i + 1, count - 1)];
        low = at_most(low, at_most(a, b));
        high = at_least(high, at_least(a, b));
        poison += a + b;
    }
    // The floor keeps a block of nearly equal values from magnifying the rounding of its centre.
    Floats centre = (high + low) * 0.5f, floor = at_least(centre, -centre) * 1e-5f + 1e-30f;
    Floats unit = at_least((high - low) / 254.0f, floor), inverse = 1.0f / unit;
    *scale = unit;
    *offset = centre - unit * (float)INT8_ZERO + poison * 0.0f;  // a NaN must reach the output
    for (int64_t i = 0; i < count; i += 4) {
        Words word = {0};
        for (int j = 0; j < 4; j++) {
            Floats rounded = (x[least(i + j, count - 1)] - centre) * inverse + (ROUNDER + INT8_ZERO);
            word |= ((Words)rounded & 0xff) << 8 * j;
        }
        words[i / 4] = word;
    }
}

// For int8 the target holds the words, then each block's scale and offset, and then the outliers.
void step_convert(Worker *worker, const Step *step) {
    int64_t blocks = pieces(step->width, INT8_BLOCK);
    FOR_TASKS(task, worker, worker->strips * blocks) {
        int64_t strip = task / blocks, block = task % blocks, first = block * INT8_BLOCK;
        int64_t count = least(INT8_BLOCK, step->width - first);
        const Floats *x = features(worker, strip, step->source + first);
        Floats *target = features(worker, strip, step->target);
        if (step->format == INT8) {
            Floats *ranges = target + pieces(step->width, 4), *scale = ranges + 2 * block, rest[INT8_BLOCK];
            for (int64_t n = 0; n < step->outlier_count; n++) {
                int64_t i = step->outliers[n] - first;
                if (i < 0 || i >= count) continue;
                if (x != rest) x = memcpy(rest, x, count * sizeof(Floats));
                ranges[2 * blocks + n] = rest[i];
                rest[i] = splat(0);
            }
            to_int8(x, count, (Words *)target + first / 4, scale, scale + 1);
        } else {
            for (int64_t i = 0; i < count; i += 2)
                target[(first + i) / 2] = (Floats)pair_lanes(x[i], x[i + 1]);
        }
    }
}
