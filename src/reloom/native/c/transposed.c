// A product whose weight is [inputs, outputs], as in GPT-2 and in the experts. It is read where torch keeps it,
// because a reordered copy would miss a write through a raw pointer.
#include "amx.h"

// A panel is a square of the weight, of at most PANEL words each way, turned into the scratch.
enum { PANEL = 192, PANEL_PITCH = PANEL + LINE_WORDS, STREAM_ROWS = 4, STREAM_TOKENS = LANES > 12 ? LANES : 12 };

int64_t transposed_scratch(void) { return PANEL * PANEL_PITCH / LANES; }

// Word `k` of LANES consecutive outputs.
INLINE Words words_at(int format, const Step *step, int64_t k, int64_t output) {
    if (format == FLOAT32) return *(const Words *)((const uint32_t *)step->weight + k * step->outputs + output);
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2)));
    const uint16_t *low = (const uint16_t *)step->weight + 2 * k * step->outputs + output, *high = low + step->outputs;
    return __builtin_convertvector(*(const Halves *)low, Words) |
           __builtin_convertvector(*(const Halves *)high, Words) << 16;
}

// Few tokens wait for memory. So here outputs lie in the lanes, and whole rows of the weight stream past.
INLINE void stream(int format, Worker *worker, const Step *shared) {
    const Step step = *shared;
    int64_t tokens = worker->tokens, lines = step.outputs / LINE_WORDS;
    int64_t room = PANEL * PANEL_PITCH / LINE_WORDS / tokens;
    int64_t tasks = pieces(pieces(lines, room), worker->threads) * worker->threads;
    enum { LINE = LINE_WORDS / LANES };
    FOR_TASKS(task, worker, tasks) {
        int64_t first = lines * task / tasks * LINE_WORDS, end = lines * (task + 1) / tasks * LINE_WORDS;
        memset(worker->scratch, 0, (end - first) * tokens * sizeof(float));
        for (int64_t k = 0; k < step.width >> format; k += STREAM_ROWS) {
            uint32_t x[STREAM_TOKENS][STREAM_ROWS];
            for (int64_t token = 0; token < tokens; token++)
                UNROLLED for (int r = 0; r < STREAM_ROWS; r++)
                    x[token][r] = ((uint32_t *)features(worker, token / LANES, step.source + k + r))[token % LANES];
            Floats *sums = worker->scratch;
            for (int64_t output = first; output < end; output += LINE_WORDS) {
                Words w[STREAM_ROWS][LINE];
                const float *ahead = (const float *)step.weight + (k + 2 * STREAM_ROWS) * step.outputs;
                UNROLLED for (int r = 0; r < STREAM_ROWS; r++) {
                    __builtin_prefetch(ahead + r * step.outputs + place_in_rows(format, output, step.outputs));
                    UNROLLED for (int v = 0; v < LINE; v++)
                        w[r][v] = words_at(format, &step, k + r, output + v * LANES);
                }
                for (int64_t token = 0; token < tokens; token++, sums += LINE) {
                    UNROLLED for (int v = 0; v < LINE; v++) {
                        Floats sum = {0};
                        UNROLLED for (int r = 0; r < STREAM_ROWS; r++) {
                            Words own = x[token][r] + (Words){0};
                            if (format == FLOAT32) sum += (Floats)w[r][v] * (Floats)own;
                            else sum = dot_bfloat16(sum, w[r][v], own);
                        }
                        sums[v] += sum;
                    }
                }
            }
        }
        for (int64_t strip = 0; strip < worker->strips; strip++) {
            for (int64_t i = 0; i < end - first; i++) {
                int64_t place = (i / LINE_WORDS * tokens + strip * LANES) * LINE_WORDS;
                const float *line = (const float *)worker->scratch + place;
                Floats *y = features(worker, strip, step.target + first + i);
                *y = splat(0);
                for (int64_t lane = 0; lane < least(LANES, tokens - strip * LANES); lane++)
                    ((float *)y)[lane] = line[lane * LINE_WORDS + i % LINE_WORDS];
            }
            finish_product(&step, features(worker, strip, 0), first, end);
        }
    }
}

INLINE uint32_t word_at(int format, const Step *step, int64_t k, int64_t output) {
    if (format == FLOAT32) return ((const uint32_t *)step->weight)[k * step->outputs + output];
    const uint16_t *low = (const uint16_t *)step->weight + 2 * k * step->outputs + output;
    return *low | (uint32_t)low[step->outputs] << 16;
}

INLINE void turn(int format, const Step *step, uint32_t *panel, int64_t first, int64_t rows, int64_t k, int64_t depth) {
    // A vector of bfloat16 holds twice as many outputs, so it gives one square of even ones and one of odd ones.
    int64_t squares = 1 << format, pitch = step->outputs * 4 >> format;
    int64_t whole_rows = rows - rows % (squares * LANES), whole_depth = depth - depth % LANES;
    for (int64_t word = 0; word < whole_depth; word += LANES) {
        for (int64_t row = 0; row < whole_rows; row += squares * LANES) {
            int64_t place = (k + word) * squares * pitch + ((first + row) * 4 >> format);
            const char *from = (const char *)step->weight + place;
            Words square[2][LANES];
            FOR_LANES(i) {
                Words low = square[0][i] = *(const Words *)(from + i * squares * pitch);
                if (format == FLOAT32) continue;
                Words high = *(const Words *)(from + (2 * i + 1) * pitch);
                square[0][i] = (low & 0xffff) | high << 16, square[1][i] = low >> 16 | (high & 0xffff0000);
            }
            UNROLLED for (int s = 0; s < squares; s++) {
                transpose(square[s]);
                FOR_LANES(i) *(Words *)(panel + (row + i * squares + s) * PANEL_PITCH + word) = square[s][i];
            }
        }
    }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t word = row < whole_rows ? whole_depth : 0; word < depth; word++)
            panel[row * PANEL_PITCH + word] = word_at(format, step, k + word, first + row);
}

INLINE void by_panels(int format, Worker *worker, const Step *shared) {
    const Step step = *shared;
    int64_t rows = PANEL, words = step.width >> format, strip_step = worker->call->features * LANES;
    while (rows > 48 << format && pieces(step.outputs, rows) < 2 * worker->threads) rows /= 2;
    uint32_t *panel = (uint32_t *)worker->scratch;
    FOR_TASKS(task, worker, pieces(step.outputs, rows)) {
        int64_t first = task * rows, count = least(rows, step.outputs - first);
        for (int64_t k = 0; k < words; k += PANEL) {
            int64_t depth = least(PANEL, words - k), is_last = k + depth == words;
            int64_t next = is_last ? (first + rows) >> format : (k + PANEL) * step.outputs + (first >> format);
            turn(format, &step, panel, first, count, k, depth);
            for (int64_t strip = 0, left = tiles_of(worker->strips); left; left--) {
                Multiplication m = {
                    .rows = count, .strips = pieces(worker->strips - strip, left), .depth = depth,
                    .scalars = panel, .scalar_row_step = PANEL_PITCH, .scalar_depth_step = 1,
                    .vectors = features(worker, strip, step.source + k),
                    .vector_strip_step = strip_step, .vector_depth_step = LANES,
                    .sums = (float *)features(worker, strip, step.target + first),
                    .sum_row_step = LANES, .sum_strip_step = strip_step, .accumulates = k > 0,
                    // The last strips fetch the next panel, so that it is still near when it is turned.
                    .next = left == 1 ? (const float *)step.weight + next : 0, .next_row_step = step.outputs,
                };
                if (format == FLOAT32) multiply(format, &m);
                else multiply_rounded(format, &m);
                for (int64_t done = strip + m.strips; strip < done; strip++)
                    if (is_last) finish_product(&step, features(worker, strip, 0), first, first + count);
            }
        }
    }
}

void step_transposed_product(Worker *worker, const Step *step) {
    int is_even = step->outputs % LINE_WORDS == 0 && step->width % (STREAM_ROWS << step->format) == 0;
    if (worker->tokens <= STREAM_TOKENS && is_even) {
        if (step->format == BFLOAT16) stream(BFLOAT16, worker, step);
        else stream(FLOAT32, worker, step);
    } else if (step->format == BFLOAT16) by_panels(BFLOAT16, worker, step);
    else by_panels(FLOAT32, worker, step);
}
