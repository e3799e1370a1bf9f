// The steps that treat each token by itself: moving it in and out, embeddings, norms, and rotary positions.
#include <math.h>

#include "worker.h"

enum { MOVED_FEATURES = 256 };  // at a time, so that they stay in the first cache

// Between a [batch, length, width] tensor and the workspace. Loading fills spare lanes with zeros.
INLINE void move(Worker *worker, const Step *step, int loading) {
    const Call *call = worker->call;
    const Argument tensor = call->arguments[step->argument];
    int64_t blocks = pieces(step->width, MOVED_FEATURES);
    FOR_TASKS(task, worker, worker->strips * blocks) {
        int64_t strip = task / blocks, first = task % blocks * MOVED_FEATURES;
        int64_t count = least(MOVED_FEATURES, step->width - first);
        int64_t lanes = least(LANES, worker->tokens - strip * LANES);
        float *own = (float *)features(worker, strip, (loading ? step->target : step->source) + first);
        float *rows[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            int64_t place = place_of(call, worker->first_token + strip * LANES + least(lane, lanes - 1));
            rows[lane] = (float *)tensor.data + place / call->length * tensor.strides[0] +
                         place % call->length * tensor.strides[1] + first * tensor.strides[2];
        }
        int64_t i = 0;
        for (; tensor.strides[2] == 1 && i + LANES <= count; i += LANES) {
            Words square[LANES], *vectors = (Words *)own + i;
            FOR_LANES(n) square[n] = !loading ? vectors[n] : n < lanes ? *(Words *)(rows[n] + i) : (Words){0};
            transpose(square);
            FOR_LANES(n) {
                if (loading) vectors[n] = square[n];
                else if (n < lanes) *(Words *)(rows[n] + i) = square[n];
            }
        }
        for (; i < count; i++) {
            for (int lane = 0; lane < LANES; lane++) {
                if (loading) own[i * LANES + lane] = lane < lanes ? rows[lane][i * tensor.strides[2]] : 0;
                else if (lane < lanes) rows[lane][i * tensor.strides[2]] = own[i * LANES + lane];
            }
        }
    }
}

void step_load(Worker *worker, const Step *step) { move(worker, step, 1); }
void step_store(Worker *worker, const Step *step) { move(worker, step, 0); }

// Looks each token's id up in a table. If `plus` is given it is the target, and the row is added to it.
void step_embed(Worker *worker, const Step *shared) {
    const Step step = *shared;
    Call *call = worker->call;
    const Argument ids = call->arguments[step.argument];
    int64_t blocks = pieces(step.width, MOVED_FEATURES);
    FOR_TASKS(task, worker, worker->strips * blocks) {
        int64_t strip = task / blocks, first = task % blocks * MOVED_FEATURES, rows[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            int64_t place = place_of(call, worker->first_token + least(strip * LANES + lane, worker->tokens - 1));
            int64_t offset = place / call->length * ids.strides[0] + place % call->length * ids.strides[1];
            int64_t id = ((const int64_t *)ids.data)[offset];
            if (id < 0 || id >= step.outputs) id = 0, atomic_store(&call->has_bad_id, 1);
            rows[lane] = id * step.width;
        }
        Floats *y = features(worker, strip, step.target);
        int64_t i = first, end = least(first + MOVED_FEATURES, step.width);
        for (; !step.halved && i + LANES <= end; i += LANES) {
            Words square[LANES];
            FOR_LANES(n) square[n] = *(const Words *)((const float *)step.weight + rows[n] + i);
            transpose(square);
            FOR_LANES(n) y[i + n] = step.plus == ABSENT ? (Floats)square[n] : y[i + n] + (Floats)square[n];
        }
        for (; i < end; i++) {
            Floats value;
#pragma GCC unroll 16
            for (int lane = 0; lane < LANES; lane++) value[lane] = parameter(&step, step.weight, rows[lane] + i);
            y[i] = step.plus == ABSENT ? value : y[i] + value;
        }
    }
}

// The mean of x - centre, or of its square. Several sums hide the latency of adding, and lose fewer bits.
INLINE Floats moment(const Floats *x, int64_t width, Floats centre, int squared) {
    Floats sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 <= width; i += 4)
        for (int j = 0; j < 4; j++) sums[j] += (x[i + j] - centre) * (squared ? x[i + j] - centre : splat(1));
    for (; i < width; i++) sums[0] += (x[i] - centre) * (squared ? x[i] - centre : splat(1));
    return (sums[0] + sums[1] + (sums[2] + sums[3])) / (float)width;
}

void step_norm(Worker *worker, const Step *shared) {
    const Step step = *shared;
    FOR_TASKS(task, worker, worker->strips * step.heads) {
        int64_t strip = task / step.heads, first = task % step.heads * step.width;
        const Floats *x = features(worker, strip, step.source + first);
        const Floats *plus = step.plus == ABSENT ? 0 : features(worker, strip, step.plus + first);
        Floats *y = features(worker, strip, step.target + first);
        Floats mean = step.centred ? moment(x, step.width, splat(0), 0) : splat(0);
        Floats scale = moment(x, step.width, mean, 1) + (float)step.epsilon;
        for (int lane = 0; lane < LANES; lane++) scale[lane] = 1 / sqrtf(scale[lane]);
        for (int64_t i = 0; i < step.width; i++) {
            Floats value = (x[i] - mean) * scale;
            if (step.gain) value *= parameter(&step, step.gain, i) + (float)step.gain_offset;
            if (step.bias) value += parameter(&step, step.bias, i);
            y[i] = plus ? value + plus[i] : value;
        }
    }
}

void step_rotate(Worker *worker, const Step *step) {
    int64_t half = step->width / 2, apart = step->adjacent ? 1 : half, next = step->adjacent ? 2 : 1;
    FOR_TASKS(task, worker, worker->strips * step->heads) {
        int64_t strip = task / step->heads;
        const Floats *cosine = features(worker, strip, step->times), *sine = features(worker, strip, step->plus);
        Floats *x = features(worker, strip, step->target + task % step->heads * step->width);
        for (int64_t pair = 0; pair < half; pair++) {
            int64_t i = pair * next, j = i + apart;
            Floats a = x[i], b = x[j];
            x[i] = a * cosine[i] - b * sine[i];
            x[j] = b * cosine[j] + a * sine[j];
        }
    }
}
