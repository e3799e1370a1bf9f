// Attention within each sequence, with queries in the lanes. The source holds all queries, keys, then values.
#include <float.h>
#include <math.h>

#include "amx.h"
#include "functions.h"

enum { TILE_QUERIES = TILE_STRIPS * LANES, TASK_QUERIES = 256 };
enum { PAIRED = 32 };  // A row of an AMX tile holds this many values.
#ifdef __AVX512BF16__
enum { MAY_ROUND = 1 };
#else
enum { MAY_ROUND = 0 };
#endif

// One head of one sequence, copied so that each feature's tokens lie side by side, `pitch` from the next's.
typedef struct {
    const Call *call;
    const Step *step;
    int64_t sequence, number, start, length, pitch;
    const float *queries, *keys, *values;
    // If not null, these hold pairs of bfloat16, as [features / 2, pitch], [keys, features / 2] and [features, pitch].
    uint32_t *paired_queries, *paired_keys, *paired_values;
} Head;

// A few strips of a head's queries, and the keys that any of them sees.
typedef struct {
    int64_t query, strips, key, keys;
    Floats *scores;  // [keys, strips]
} Tile;

// In vectors. It is odd, so that the features fall into different sets of the cache.
static int64_t pitch_of(int64_t length) { return (pieces(length, LANES) + 3) | 1; }

enum { COPIES = MAY_ROUND ? 7 : 4 };  // The scratch holds this many arrays as large as a head, then the scores.

int64_t attention_scratch(const Call *call) {
    if (!call->head_size) return 0;
    return COPIES * call->head_size * pitch_of(call->longest) + (call->longest + PAIRED) * TILE_STRIPS;
}

// Copies the strips that hold tokens [from, to) of the sequence, and returns where its token 0 lies.
static const float *gather(const Worker *worker, const Head *head, Floats *copy, int64_t feature, int64_t from,
                           int64_t to) {
    int64_t start = head->start - worker->first_token, pitch = head->pitch / LANES, width = head->step->width;
    int64_t end = pieces(start + to, LANES);
    for (int64_t strip = (start + from) / LANES; strip <= end; strip++) {
        Floats *column = copy + strip - start / LANES;
        const Floats *x = features(worker, least(strip, end - 1), feature);  // one more, for unaligned loads
        for (int64_t i = 0; i < width; i++) column[i * pitch] = x[i];
    }
    return (const float *)copy + start % LANES;
}

static void scatter(const Worker *worker, const Head *head, const float *mixed, int64_t from, int64_t to) {
    int64_t start = head->start - worker->first_token, width = head->step->width, pitch = head->pitch;
    int64_t end = start + to == worker->tokens ? worker->strips * LANES : start + to;  // spare lanes too
    for (int64_t token = (start + from) / LANES * LANES; token < end; token += LANES) {
        Floats *y = features(worker, token / LANES, head->step->target + head->number * width);
        int first_lane = most(start + from - token, 0), end_lane = least(end - token, LANES);
        for (int64_t i = 0; i < width; i++)
            store_lanes(y + i, *(const Floats *)(mixed + i * pitch + token - start), first_lane, end_lane);
    }
}

// DeBERTa's terms. Each table is [features, distance], and distance 0 is in column `length - 1`.
static void add_relative_terms(const Head *head, const Tile *t, int64_t strip) {
    const Argument *by_key = &head->call->arguments[head->step->relative_keys];
    const Argument *by_query = &head->call->arguments[head->step->relative_queries];
    int64_t query = t->query + strip * LANES, width = head->step->width, pitch = by_key->strides[0];
    for (int64_t key = 0; key < t->keys; key++) {
        int64_t column = head->number * width * pitch + head->call->length - 1 + query - (t->key + key);
        const float *keys = (const float *)by_key->data + column, *queries = (const float *)by_query->data + column;
        Floats first = {0}, second = {0};
        for (int64_t i = 0; i < width; i++) {
            first += *(const Floats *)(head->queries + i * head->pitch + query) * *(const Floats *)(keys + i * pitch);
            second += head->keys[i * head->pitch + t->key + key] * *(const Floats *)(queries + i * pitch);
        }
        t->scores[key * t->strips + strip] += first + second;
    }
}

// The bias is [batch, heads, length, length], and is added to scores that are not yet scaled.
static void add_bias(const Head *head, const Tile *t, int64_t strip) {
    const Call *call = head->call;
    const Argument bias = call->arguments[head->step->score_bias];
    const float *own = (const float *)bias.data + head->sequence * bias.strides[0] + head->number * bias.strides[1];
    const float *rows[LANES];
    int64_t origin = head->sequence * call->length;
    for (int lane = 0; lane < LANES; lane++) {
        int64_t query = least(t->query + strip * LANES + lane, head->length - 1);
        rows[lane] = own + (place_of(call, head->start + query) - origin) * bias.strides[2];
    }
    for (int64_t key = 0; key < t->keys; key++) {
        int64_t column = (place_of(call, head->start + t->key + key) - origin) * bias.strides[3];
        Floats values;
        for (int lane = 0; lane < LANES; lane++) values[lane] = rows[lane][column];
        t->scores[key * t->strips + strip] += values * (float)(1 / head->step->scale);
    }
}

// The first key that a query sees, and the one after its last. Null if it sees them all.
static const int32_t *span_of(const Head *head, int64_t query) {
    const int32_t *spans = head->call->arguments[head->step->argument].data;
    return spans ? spans + 2 * (head->start + least(query, head->length - 1)) : 0;
}

static void hide_keys(const Head *head, const Tile *t, int64_t strip) {
    Ints first, end, averages;
    for (int lane = 0; lane < LANES; lane++) {
        const int32_t *span = span_of(head, t->query + strip * LANES + lane);
        first[lane] = span[0] - t->key, end[lane] = span[1] - t->key;
        averages[lane] = -(span[0] == AVERAGES);
    }
    for (int32_t key = 0; key < t->keys; key++) {
        Floats *score = t->scores + key * t->strips + strip;
        *score = pick((first <= key) & (key < end), pick(averages, splat(0), *score), splat(-INFINITY));
    }
}

// Leaves the numerators in `scores`, and returns what to multiply by: 0 for a query that sees nothing.
static Floats softmax(Floats *scores, int64_t keys, int64_t step, float scale) {
    Floats top = splat(-FLT_MAX), other = top, total = {0};
    for (int64_t key = 0; key < keys; key += 2) {
        top = at_least(top, scores[key * step]);
        other = at_least(other, scores[least(key + 1, keys - 1) * step]);
    }
    top = at_least(top, other);
    for (int64_t key = 0; key < keys; key++) {
        Floats power = (scores[key * step] - top) * (scale * LOG2_E);
        // Smaller shares are lost in the sum anyway, and would make slow subnormal products.
        total += scores[key * step] = pick(power < -64.0f, splat(0), power_of_two(power));
    }
    return pick(total == 0.0f, splat(0), 1.0f / total);
}

#ifdef __AVX512BF16__
INLINE Words paired_features(const float *x, int64_t pitch, int64_t pair) {
    return pair_lanes(*(const Floats *)(x + 2 * pair * pitch), *(const Floats *)(x + (2 * pair + 1) * pitch));
}

// Rounds a head to bfloat16 in the forms that tiles take. Values past its end become zeros, as they may be NaN.
static void pair_head(Head *head, Floats *memory, int64_t from, int64_t to) {
    int64_t pairs = head->step->width / 2, pitch = head->pitch;
    uint32_t *queries = head->paired_queries = (uint32_t *)memory;
    uint32_t *keys = head->paired_keys = queries + pairs * pitch, *values = head->paired_values = keys + pairs * pitch;
    for (int64_t pair = 0; pair < pairs; pair++)
        for (int64_t query = from; query < to; query += LANES)
            *(Words *)(queries + pair * pitch + query) = paired_features(head->queries + query, pitch, pair);
    for (int64_t key = 0; key < head->length; key += LANES) {
        for (int64_t pair = 0; pair < pairs; pair += LANES) {
            Words square[LANES];
            for (int i = 0; i < LANES; i++) square[i] = paired_features(head->keys + key, pitch, pair + i);
            transpose(square);
            for (int i = 0; i < LANES; i++) *(Words *)(keys + (key + i) * pairs + pair) = square[i];
        }
    }
    for (int64_t key = 0; key < head->length; key += PAIRED) {
        Ints past_end = (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + (int32_t)(key - head->length);
        for (int64_t i = 0; i < 2 * pairs; i++) {
            const Floats *x = (const Floats *)(head->values + i * pitch + key);
            Floats first = pick(past_end < 0, x[0], splat(0)), second = pick(past_end < -LANES, x[1], splat(0));
            *(Words *)(values + i * pitch + key / 2) = pair_neighbours(first, second);
        }
    }
}
#endif

static void multiply_rounded_head(const Multiplication *m) { multiply_rounded(BFLOAT16, m); }

static void score(const Head *head, const Tile *t) {
    Multiplication m = {
        .rows = t->keys, .strips = t->strips, .depth = head->step->width,
        .scalars = head->keys + t->key, .scalar_row_step = 1, .scalar_depth_step = head->pitch,
        .vectors = head->queries + t->query, .vector_strip_step = LANES, .vector_depth_step = head->pitch,
        .sums = (float *)t->scores, .sum_row_step = t->strips * LANES, .sum_strip_step = LANES,
    };
    if (!(MAY_ROUND && head->paired_keys)) return multiply(FLOAT32, &m);
    m.rows = pieces(t->keys, LANES) * LANES, m.depth /= 2, m.vectors = head->paired_queries + t->query;
    m.scalars = head->paired_keys + t->key * m.depth, m.scalar_row_step = m.depth, m.scalar_depth_step = 1;
    multiply_rounded_head(&m);
}

static void mix(const Head *head, const Tile *t, float *mixed) {
    Multiplication m = {
        .rows = head->step->width, .strips = t->strips, .depth = t->keys,
        .scalars = head->values + t->key, .scalar_row_step = head->pitch, .scalar_depth_step = 1,
        .vectors = t->scores, .vector_strip_step = LANES, .vector_depth_step = t->strips * LANES,
        .sums = mixed + t->query, .sum_row_step = head->pitch, .sum_strip_step = LANES,
    };
    if (!(MAY_ROUND && head->paired_keys)) return multiply(FLOAT32, &m);
    m.depth = pieces(t->keys, PAIRED) * PAIRED / 2, m.scalars = head->paired_values + t->key / 2;
    memset(t->scores + t->keys * t->strips, 0, (2 * m.depth - t->keys) * t->strips * sizeof(Floats));
    for (int64_t pair = 0; pair < m.depth; pair++) {
        const Floats *two = t->scores + 2 * pair * t->strips;
        for (int64_t s = 0; s < t->strips; s++)
            t->scores[pair * t->strips + s] = (Floats)pair_lanes(two[s], two[t->strips + s]);
    }
    multiply_rounded_head(&m);
}

static void attend(const Head *head, Tile t, float *mixed) {
    const Step *step = head->step;
    if (span_of(head, 0)) {
        int64_t first = head->length, end = 0;
        for (int64_t query = t.query; query < t.query + t.strips * LANES; query++)
            first = least(first, span_of(head, query)[0]), end = most(end, span_of(head, query)[1]);
        t.key = least(most(first, 0), head->length - 1);
        if (head->paired_keys) t.key -= t.key % PAIRED;
        t.keys = most(end - t.key, 1);
    }
    score(head, &t);
    Floats shares[TILE_STRIPS];
    for (int64_t strip = 0; strip < t.strips; strip++) {
        if (step->relative_keys != ABSENT) add_relative_terms(head, &t, strip);
        if (step->score_bias != ABSENT) add_bias(head, &t, strip);
        if (span_of(head, 0)) hide_keys(head, &t, strip);
        shares[strip] = softmax(t.scores + strip, t.keys, t.strips, step->scale);
    }
    mix(head, &t, mixed);
    for (int64_t i = 0; i < step->width; i++)
        for (int64_t strip = 0; strip < t.strips; strip++)
            ((Floats *)(mixed + i * head->pitch + t.query))[strip] *= shares[strip];
}

void step_attend(Worker *worker, const Step *step) {
    const Call *call = worker->call;
    int64_t runs = pieces(call->longest, TASK_QUERIES), width = step->width;
    FOR_TASKS(task, worker, worker->sequences * step->heads * runs) {
        Head head = {.call = call, .step = step, .number = task / runs % step->heads};
        head.sequence = worker->first_sequence + task / runs / step->heads;
        head.start = start_of(call, head.sequence);
        head.length = start_of(call, head.sequence + 1) - head.start;
        head.pitch = pitch_of(head.length) * LANES;
        int64_t from = task % runs * TASK_QUERIES, to = least(from + TASK_QUERIES, head.length);
        if (from >= to) continue;

        int64_t size = width * pitch_of(head.length);
        int64_t keys = step->source + (step->heads + head.number * step->key_heads / step->heads) * width;
        head.queries = gather(worker, &head, worker->scratch, step->source + head.number * width, from, to);
        head.keys = gather(worker, &head, worker->scratch + size, keys, 0, head.length);
        head.values = gather(worker, &head, worker->scratch + 2 * size, keys + step->key_heads * width, 0, head.length);
#ifdef __AVX512BF16__
        if (step->format != FLOAT32 && has_fast_bfloat16() && width % PAIRED == 0 && head.length >= PAIRED)
            pair_head(&head, worker->scratch + 4 * size + 1, from, to);
#endif
        float *mixed = (float *)(worker->scratch + 3 * size + 1);  // `scatter` reads a vector to either side
        for (int64_t query = from; query < to; query += TILE_QUERIES) {
            int64_t strips = pieces(least(TILE_QUERIES, to - query), LANES);
            attend(&head, (Tile){query, strips, 0, head.length, worker->scratch + COPIES * size}, mixed);
        }
        scatter(worker, &head, mixed, from, to);
    }
}
