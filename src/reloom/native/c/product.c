// A linear layer: target = activation(weight @ source + bias) * gain * times + plus.
#include "amx.h"
#include "functions.h"

// A task is TASK_ROWS outputs for GROUP_STRIPS of tokens. DEPTH words of those tokens stay in the second cache
// while the weights stream past, BAND_ROWS at a time.
enum { TASK_ROWS = 192, BAND_ROWS = 24, AMX_BAND_ROWS = 32, GROUP_STRIPS = 128 / LANES, DEPTH = 768 };

INLINE void finish_as(int64_t activation, const Step *step, Floats *strip, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++) {
        Floats value = strip[step->target + row];
        if (step->bias) value += parameter(step, step->bias, row);
        value = activate(activation, value);
        if (step->gain) value *= parameter(step, step->gain, row);
        if (step->times != ABSENT) value *= strip[step->times + row];
        if (step->plus != ABSENT) value += strip[step->plus + row];
        strip[step->target + row] = value;
    }
}

void finish_product(const Step *restrict step, Floats *restrict strip, int64_t first, int64_t end) {
    if (step->activation == IDENTITY) finish_as(IDENTITY, step, strip, first, end);
    else if (step->activation == GELU) finish_as(GELU, step, strip, first, end);
    else finish_as(step->activation, step, strip, first, end);
}

static void add_outliers(const Step *restrict step, Floats *restrict strip, int64_t first, int64_t end) {
    const Floats *x = strip + step->source + pieces(step->width, 4) + 2 * pieces(step->width, INT8_BLOCK);
    int64_t count = step->outlier_count;
    for (int64_t row = first; count && row < end; row++) {
        Floats sum = strip[step->target + row];
        UNROLLED for (int n = 0; n < MOST_OUTLIERS; n++)
            if (n < count) sum += x[n] * step->outlier_weights[row * count + n];
        strip[step->target + row] = sum;
    }
}

// Outputs [first, end) of strips [strip, end_strip), from the words at `k` on.
INLINE void band(int format, const Worker *worker, const Step *step, int64_t first, int64_t end, int64_t strip,
                 int64_t end_strip, int64_t k) {
    int64_t words = pieces(step->width, 1 << format), blocks = pieces(step->width, INT8_BLOCK);
    int64_t strip_step = worker->call->features * LANES, block = k / BLOCK_WORDS;
    for (int64_t left = tiles_of(end_strip - strip); left; left--) {
        Multiplication m = {
            .rows = end - first, .strips = pieces(end_strip - strip, left), .depth = least(DEPTH, words - k),
            .scalars = (const uint32_t *)step->weight + first * words + k,
            .scalar_row_step = words, .scalar_depth_step = 1, .lookahead = MOST_ROWS * words,
            .vectors = features(worker, strip, step->source + k),
            .vector_strip_step = strip_step, .vector_depth_step = LANES,
            .sums = (float *)features(worker, strip, step->target + first),
            .sum_row_step = LANES, .sum_strip_step = strip_step, .accumulates = k > 0,
        };
        if (format == INT8) {
            m.ranges = (const float *)features(worker, strip, step->source + words + 2 * block);
            m.block_scales = step->block_scales + first * blocks + block;
            m.block_sums = step->block_sums + first * blocks + block;
            m.blocks = blocks;
        }
        if (format == FLOAT32) multiply(format, &m);
        else multiply_rounded(format, &m);
        for (int64_t done = strip + m.strips; strip < done; strip++) {
            if (k + DEPTH < words) continue;
            if (format == INT8) add_outliers(step, features(worker, strip, 0), first, end);
            finish_product(step, features(worker, strip, 0), first, end);
        }
    }
}

// A last strip that is mostly empty would waste most of its lanes, so it is FOLDED into the scratch.
enum { FOLDED_TOKENS = LANES / 4, MOST_FOLDS = 2 };

int64_t product_scratch(const Call *call) { return call->features / 4 * MOST_FOLDS; }

static int64_t folds_for(const Worker *worker, const Step *step) {
    int64_t folds = pieces(worker->tokens % LANES, FOLDED_TOKENS);
    // Beside other strips it reads the weights again, which only AVX2's slower arithmetic makes up for.
    int64_t worthwhile = worker->strips == 1 || LANES == 8 ? MOST_FOLDS : 1;
    return step->format == FLOAT32 && step->width % 4 == 0 && folds <= worthwhile ? folds : 0;
}

static void fold(const Worker *worker, const Step *step, int64_t folds) {
    const Floats *x = features(worker, worker->strips - 1, step->source);
    for (int64_t k = 0; k < step->width / 4; k++) {
        for (int64_t part = 0; part < folds; part++) {
            float *folded = (float *)(worker->scratch + k * folds + part);
            const float *four = (const float *)(x + 4 * k) + part * FOLDED_TOKENS;
            UNROLLED for (int token = 0; token < FOLDED_TOKENS; token++)
                UNROLLED for (int j = 0; j < 4; j++) folded[4 * token + j] = four[j * LANES + token];
        }
    }
}

static void folded_band(const Worker *worker, const Step *step, int64_t first, int64_t end, int64_t folds) {
    Floats sums[BAND_ROWS * MOST_FOLDS], *strip = features(worker, worker->strips - 1, 0);
    Multiplication m = {
        .rows = end - first, .depth = step->width / 4,
        .scalars = (const float *)step->weight + first * step->width,
        .scalar_row_step = step->width, .scalar_depth_step = 4, .lookahead = MOST_ROWS * step->width,
        .vectors = worker->scratch, .vector_strip_step = LANES, .vector_depth_step = folds * LANES,
        .sums = (float *)sums, .sum_row_step = MOST_FOLDS * LANES, .sum_strip_step = LANES,
    };
    if (folds == 1) tiles(FOLDED, 1, &m);
    else tiles(FOLDED, 2, &m);
    for (int64_t row = first; row < end; row++) {
        const float *four = (const float *)(sums + (row - first) * MOST_FOLDS);
        float *y = (float *)(strip + step->target + row);
        *(Floats *)y = splat(0);
        for (int64_t token = 0; token < folds * FOLDED_TOKENS; token++, four += 4)
            y[token] = four[0] + four[1] + (four[2] + four[3]);
    }
    finish_product(step, strip, first, end);
}

void step_product(Worker *worker, const Step *step) {
    int64_t folds = folds_for(worker, step), strips = worker->strips - (folds > 0);
    if (folds) fold(worker, step, folds);
    // CPUs with only AVX2 have a small second cache. One group is left whole, so that the weights are read once.
    int64_t group_strips = LANES == 8 && strips > GROUP_STRIPS ? GROUP_STRIPS / 2 : GROUP_STRIPS;
    int64_t groups = most(pieces(strips, group_strips), 1), words = pieces(step->width, 1 << step->format);
    int64_t band_rows = HAS_AMX && step->format != FLOAT32 ? AMX_BAND_ROWS : BAND_ROWS;
    int64_t rows = groups * step->outputs >= 4 * TASK_ROWS * worker->threads ? TASK_ROWS : band_rows;
    int64_t row_tasks = pieces(step->outputs, rows), tiles = pieces(strips, TILE_STRIPS);
    FOR_TASKS(task, worker, groups * row_tasks) {
        int64_t group = task / row_tasks, first = task % row_tasks * rows, end = least(first + rows, step->outputs);
        int64_t strip = tiles * group / groups * TILE_STRIPS;
        int64_t end_strip = least(tiles * (group + 1) / groups * TILE_STRIPS, strips);
        for (int64_t k = 0; k < words; k += DEPTH) {
            for (int64_t row = first; row < end; row += band_rows) {
                int64_t stop = least(row + band_rows, end);
                if (step->format == FLOAT32) band(FLOAT32, worker, step, row, stop, strip, end_strip, k);
                else if (step->format == BFLOAT16) band(BFLOAT16, worker, step, row, stop, strip, end_strip, k);
                else band(INT8, worker, step, row, stop, strip, end_strip, k);
                if (folds && group == groups - 1 && k + DEPTH >= words) folded_band(worker, step, row, stop, folds);
            }
        }
    }
}
