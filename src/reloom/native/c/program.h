// What Python hands over: a list of steps, and one batch to run them on. ../abi.py mirrors these records.
//
// Tokens lie in the lanes of a vector, so weights are only ever broadcast, and are read where torch keeps
// them. A strip is one vector of tokens for every feature of the workspace. A step names its operands by
// their first feature.
#pragma once
#include <stdint.h>

enum Kind { LOAD, STORE, NORM, ROTATE, CONVERT, PRODUCT, ATTEND, EMBED, TRANSPOSED_PRODUCT };
// A 32-bit word of a product's operand holds 1, 2 or 4 consecutive features.
enum Format { FLOAT32, BFLOAT16, INT8 };
enum Activation { IDENTITY, GELU, GELU_TANH, RELU, SILU, QUICK_GELU, TANH };
enum { ABSENT = -1, INT8_BLOCK = 128 };  // this many features of a token, or of a weight's row, share one int8 scale
enum { MOST_OUTLIERS = 4 };
enum { AVERAGES = -1 };  // As the first key of a span, this gives all the keys the same weight.

typedef struct {
    int64_t kind;
    int64_t source, target;
    int64_t width;        // the features read; for NORM, ROTATE and ATTEND, those of one head
    int64_t outputs;      // PRODUCT: the features written. EMBED: the rows of the table
    int64_t heads, key_heads;
    int64_t format;       // CONVERT, PRODUCT. ATTEND may round to bfloat16 unless this is FLOAT32
    int64_t activation;   // PRODUCT
    int64_t times, plus;  // features that multiply, then are added to, the result. ROTATE: cosines, sines
    int64_t centred;      // NORM: subtracts the mean
    int64_t adjacent;     // ROTATE: pairs neighbours, rather than the two halves of a head
    int64_t argument;     // LOAD, STORE: the tensor. EMBED: the ids. ATTEND: each token's span of keys
    int64_t score_bias, relative_keys, relative_queries;  // ATTEND: arguments too
    int64_t halved;       // `bias`, `gain` and the table of EMBED hold bfloat16
    // CONVERT and PRODUCT keep these features in float32, so that they do not coarsen their int8 blocks.
    int64_t outlier_count, outliers[MOST_OUTLIERS];
    double epsilon, gain_offset, scale;
    const void *weight, *bias, *gain;
    const float *block_scales, *block_sums;  // of int8 weights: each is [outputs, blocks]
    const float *outlier_weights;            // [outputs, outlier_count]; the int8 weights hold zeros there
} Step;

typedef struct {
    void *data;
    int64_t strides[4];  // in elements
} Argument;

typedef struct {
    const Step *steps;
    int64_t step_count, features;
    const Argument *arguments;
    int64_t sequences, length;  // of the padded batch
    const int64_t *places;      // each packed token's `sequence * length + position`; null if none is left out
    const int64_t *starts;      // each sequence's first packed token, then the total; null with `places`
    int64_t longest, head_size;
    int64_t capacity;  // the most tokens to run at once; at least `longest`
    int64_t threads;
    int64_t pause_after;               // A run returns after the step that takes it past this many multiplications.
    int64_t next_sequence, next_step;  // The next run goes on from here.
    _Atomic int64_t has_bad_id;        // EMBED sets this if an id is not in its table.
    char *memory;  // `reloom_memory` bytes, aligned to 64
    // torch's own OpenMP runtime, so that there is one pool of threads.
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    void (*barrier)(void);
    int (*thread_number)(void), (*thread_count)(void);
} Call;

int64_t reloom_memory(const Call *call);
int64_t reloom_run(Call *call);  // It returns 1 if it has to be called again.
