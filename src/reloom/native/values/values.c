// Casts, sums, FP8 and transposes of a conversion's blocks. ../../tensor/compiled.py calls these.
// Each gives the bits that its NumPy form does, so the compiler may not fuse a product into a sum.
// One that meets NaN or infinity says so, and leaves that block to NumPy, which words the refusal.
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define EXPORTED __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

enum { LANES = 8, AT_ONCE = 4 };
enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 };

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Integers __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(16)));
typedef uint8_t Bytes __attribute__((vector_size(8)));

// Its rows may lie apart. As the scales of another, each value serves `width` columns, less `skip` for the first.
typedef struct {
    char *start;
    int64_t kind, stride, width, skip;
} Matrix;

INLINE int64_t size_of(int kind) { return kind == FLOAT32 ? 4 : kind == FLOAT8 ? 1 : 2; }

#ifdef __x86_64__
INLINE Words widened(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Halves paired(Bytes x) {
    int64_t all;
    memcpy(&all, &x, 8);
    return (Halves)_mm_cvtepu8_epi16(_mm_cvtsi64_si128(all));
}
INLINE Halves narrowed(Words x) {
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE Bytes packed(Halves x) { return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16((__m128i)x, (__m128i)x)); }
INLINE Floats from_half(Halves x) { return (Floats)_mm256_cvtph_ps((__m128i)x); }
INLINE Halves to_half(Floats x) { return (Halves)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Integers larger(Integers a, Integers b) { return (Integers)_mm256_max_epi32((__m256i)a, (__m256i)b); }
#else
typedef _Float16 Narrow __attribute__((vector_size(16)));
INLINE Words widened(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Halves paired(Bytes x) { return __builtin_convertvector(x, Halves); }
INLINE Halves narrowed(Words x) { return __builtin_convertvector(x, Halves); }
INLINE Bytes packed(Halves x) { return __builtin_convertvector(x, Bytes); }
INLINE Floats from_half(Halves x) { return __builtin_convertvector((Narrow)x, Floats); }
INLINE Halves to_half(Floats x) { return (Halves)__builtin_convertvector(x, Narrow); }
INLINE Integers larger(Integers a, Integers b) { return (a & (a > b)) | (b & (a <= b)); }
#endif

// Lanes past `count` are zero.
INLINE Floats load(const char *at, int kind, int64_t count) {
    Floats floats = {0};
    Halves halves = {0};
    Bytes bytes = {0};
    memcpy(kind == FLOAT32 ? (void *)&floats : kind == FLOAT8 ? (void *)&bytes : &halves, at, count * size_of(kind));
    if (kind == FLOAT8) {  // E4M3's fields fit in float16's, with another bias. Its NaN becomes float16's.
        Halves code = paired(bytes), rest = code & 0x7f;
        return from_half((code & 0x80) << 8 | rest << 7 | ((Halves)(rest == 0x7f) & 0x7e00)) * 256.0f;
    }
    return kind == FLOAT32 ? floats : kind == FLOAT16 ? from_half(halves) : (Floats)(widened(halves) << 16);
}

INLINE void store(char *at, int kind, int64_t count, Floats x) {
    Words words = (Words)x;
    Halves halves = kind == FLOAT16 ? to_half(x) : narrowed((words + 0x7fff + (words >> 16 & 1)) >> 16);
    memcpy(at, kind == FLOAT32 ? (void *)&x : &halves, count * size_of(kind));
}

INLINE Integers magnitude(Floats x) { return (Integers)x & 0x7fffffff; }

INLINE int32_t greatest(Integers x) {
    int32_t most = 0;
    for (int lane = 0; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

// From these bits on, a float32 is no finite value of that kind.
INLINE int is_in_range(Integers peak, int kind) {
    return greatest(peak) < (kind == FLOAT16 ? 0x477ff000 : kind == BFLOAT16 ? 0x7f7f8000 : 0x7f800000);
}

// The body sees `at` and `lanes`. It is compiled apart for whole vectors, where `lanes` is a constant.
#define EACH_VECTOR(first, stop, ...) \
    do { \
        int64_t at = first; \
        for (const int64_t lanes = LANES; at + LANES <= (stop); at += LANES) __VA_ARGS__ \
        if (at < (stop)) { \
            const int64_t lanes = (stop) - at < LANES ? (stop) - at : LANES; \
            __VA_ARGS__ \
        } \
    } while (0)

// The body sees `first`, `stop` and `scale`, for each run of a row that has one scale.
#define EACH_GROUP(scales, row, columns, ...) \
    for (int64_t group = 0, first = 0, stop; first < columns; group++, first = stop) { \
        const float scale = ((const float *)((scales).start + row * (scales).stride))[group]; \
        stop = (group + 1) * (scales).width - (scales).skip; \
        stop = stop < columns ? stop : columns; \
        __VA_ARGS__ \
    }

#define FOR_KIND(kind, function, ...) \
    (kind == FLOAT32    ? function(FLOAT32, __VA_ARGS__) \
     : kind == BFLOAT16 ? function(BFLOAT16, __VA_ARGS__) \
                        : function(FLOAT16, __VA_ARGS__))

INLINE int scaled(int to, int from, Matrix out, Matrix in, Matrix scales, int64_t rows, int64_t columns) {
    Integers peak = {0};
    for (int64_t row = 0; row < rows; row++) {
        const char *source = in.start + row * in.stride;
        char *target = out.start + row * out.stride;
        EACH_GROUP(scales, row, columns, EACH_VECTOR(first, stop, {
            Floats x = load(source + at * size_of(from), from, lanes);
            if (from == FLOAT8) x *= scale;
            peak = larger(peak, magnitude(x));
            store(target + at * size_of(to), to, lanes, x);
        });)
    }
    return is_in_range(peak, to);
}

INLINE int cast_from(int from, Matrix out, Matrix in, Matrix scales, int64_t rows, int64_t columns) {
    return FOR_KIND(out.kind, scaled, from, out, in, scales, rows, columns);
}

EXPORTED int reloom_cast(const Matrix *out, const Matrix *in, int64_t rows, int64_t columns) {
    float one = 1;
    return FOR_KIND(in->kind, cast_from, *out, *in, (Matrix){(char *)&one, FLOAT32, 0, columns, 0}, rows, columns);
}

EXPORTED int reloom_from_fp8(const Matrix *out, const Matrix *in, const Matrix *scales, int64_t rows, int64_t columns) {
    return cast_from(FLOAT8, *out, *in, *scales, rows, columns);
}

INLINE int added_from(int from, int to, Matrix out, Matrix sums, Matrix in, int64_t rows, int64_t columns) {
    Integers peak = {0};
    for (int64_t row = 0; row < rows; row++) {
        const char *first = sums.start + row * sums.stride, *second = in.start + row * in.stride;
        char *target = out.start + row * out.stride;
        EACH_VECTOR(0, columns, {
            Floats x = load(first + at * 4, FLOAT32, lanes) + load(second + at * size_of(from), from, lanes);
            peak = larger(peak, magnitude(x));
            store(target + at * size_of(to), to, lanes, x);
        });
    }
    return is_in_range(peak, to);
}

INLINE int added(int to, Matrix out, Matrix sums, Matrix in, int64_t rows, int64_t columns) {
    return FOR_KIND(in.kind, added_from, to, out, sums, in, rows, columns);
}

// `sums` is float32.
EXPORTED int reloom_add(const Matrix *out, const Matrix *sums, const Matrix *in, int64_t rows, int64_t columns) {
    return FOR_KIND(out->kind, added, *out, *sums, *in, rows, columns);
}

// It rounds by adding a power of two that is so large that the sum keeps only FP8's bits. See quant/scaling.py.
INLINE int to_fp8(int from, Matrix out, Matrix in, Matrix scales, double *squares, int64_t rows, int64_t columns) {
    const Integers least = (Integers){0} + ((127 - 6) << 23);
    for (int64_t row = 0; row < rows; row++) {
        const char *source = in.start + row * in.stride;
        char *target = out.start + row * out.stride;
        Floats errors = {0}, lengths = {0};
        EACH_GROUP(scales, row, columns, EACH_VECTOR(first, stop, {
            Floats x = load(source + at * size_of(from), from, lanes), share = (Floats)magnitude(x) / scale;
            Words exponents = (Words)larger((Integers)share, least) >> 23;
            Floats large = (Floats)((exponents << 23) + (exponents << 3) + ((20 << 23) - 121 * 8));
            Floats total = share + large, lost = (total - large - share) * scale;
            Bytes codes = packed(narrowed(((Words)total & 0xff) | ((Words)x >> 31 << 7)));
            memcpy(target + at, &codes, lanes);
            errors += lost * lost, lengths += x * x;
        });)
        for (int lane = 0; lane < LANES; lane++) squares[0] += errors[lane], squares[1] += lengths[lane];
    }
    return 1;
}

// It adds the squared lengths of the error and of the values to `squares`.
EXPORTED int reloom_to_fp8(
    const Matrix *out, const Matrix *in, const Matrix *scales, double *squares, int64_t rows, int64_t columns
) {
    return FOR_KIND(in->kind, to_fp8, *out, *in, *scales, squares, rows, columns);
}

typedef double Doubles __attribute__((vector_size(32)));
typedef float Quarter __attribute__((vector_size(16)));

#ifdef __x86_64__
INLINE Doubles plus(Doubles sum, Quarter x, double weight) {  // The product is exact, so it may be fused.
    return (Doubles)_mm256_fmadd_pd(_mm256_cvtps_pd((__m128)x), _mm256_set1_pd(weight), (__m256d)sum);
}
#else
INLINE Doubles plus(Doubles sum, Quarter x, double weight) {
    return sum + __builtin_convertvector(x, Doubles) * weight;
}
#endif

INLINE Doubles doubles_at(const double *at, int64_t count) {
    Doubles x = {0};
    memcpy(&x, at, count * sizeof *at);
    return x;
}

INLINE void put_doubles(double *at, int64_t count, Doubles x) { memcpy(at, &x, count * sizeof *at); }

INLINE void put_floats(float *at, int64_t count, Doubles x) {
    Quarter rounded = __builtin_convertvector(x, Quarter);
    memcpy(at, &rounded, count * sizeof *at);
}

INLINE int weighted_sum(
    int kind, float *out, double *after, const double *before, const Matrix *terms, const double *weights,
    int64_t count, double scale, int64_t length
) {
    EACH_VECTOR(0, length, {
        const int64_t lower = lanes < 4 ? lanes : 4, upper = lanes - lower;
        // Adding to a negative zero changes nothing, not even the sign of a zero.
        Doubles low = -(Doubles){0}, high = low;
        if (before) low = doubles_at(before + at, lower), high = doubles_at(before + at + lower, upper);
        _Pragma("GCC unroll 4") for (int64_t n = 0; n < count; n++) {
            Floats x = load(terms[n].start + at * size_of(kind), kind, lanes);
            low = plus(low, (Quarter){x[0], x[1], x[2], x[3]}, weights[n]);
            high = plus(high, (Quarter){x[4], x[5], x[6], x[7]}, weights[n]);
        }
        if (after) {
            put_doubles(after + at, lower, low), put_doubles(after + at + lower, upper, high);
        } else {
            put_floats(out + at, lower, low * scale), put_floats(out + at + lower, upper, high * scale);
        }
    });
    return 1;
}

// It adds weighted terms of one kind to `before`, if there is one. The sums go to `after`, or times `scale` to `out`.
EXPORTED int reloom_weighted_sum(
    float *out, double *after, const double *before, const Matrix *terms, const double *weights, int64_t count,
    double scale, int64_t length
) {
    if (count != AT_ONCE)
        return FOR_KIND(terms->kind, weighted_sum, out, after, before, terms, weights, count, scale, length);
    // Copies of a known length can stay in registers.
    Matrix own[AT_ONCE];
    double factors[AT_ONCE];
    memcpy(own, terms, sizeof own), memcpy(factors, weights, sizeof factors);
    return FOR_KIND(own->kind, weighted_sum, out, after, before, own, factors, AT_ONCE, scale, length);
}

typedef uint32_t Four __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLED(Vector, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(Vector, a, b, ...) __builtin_shuffle(a, b, (Vector){__VA_ARGS__})
#endif

// Interleaving the two halves of a square's rows, as often as halving its side takes, transposes it.
#define TRANSPOSE_SQUARE(Vector, SIDE, PASSES, LOW, HIGH) \
    Vector a[SIDE], b[SIDE]; \
    UNROLLED for (int n = 0; n < SIDE; n++) memcpy(a + n, source + n * in.stride, 16); \
    UNROLLED for (int pass = 0; pass < PASSES; pass++) { \
        UNROLLED for (int n = 0; n < SIDE / 2; n++) { \
            b[2 * n] = SHUFFLED(Vector, a[n], a[n + SIDE / 2], UNPACKED LOW); \
            b[2 * n + 1] = SHUFFLED(Vector, a[n], a[n + SIDE / 2], UNPACKED HIGH); \
        } \
        memcpy(a, b, sizeof a); \
    } \
    UNROLLED for (int n = 0; n < SIDE; n++) memcpy(target + n * out.stride, a + n, 16);
#define UNPACKED(...) __VA_ARGS__

INLINE void transpose(int size, Matrix out, Matrix in, int64_t rows, int64_t columns) {
    const int64_t side = 16 / size, whole_rows = rows - rows % side, whole_columns = columns - columns % side;
    for (int64_t column = 0; column < whole_columns; column += side)
        for (int64_t row = 0; row < whole_rows; row += side) {
            const char *source = in.start + row * in.stride + column * size;
            char *target = out.start + column * out.stride + row * size;
            if (size == 2) {
                TRANSPOSE_SQUARE(Halves, 8, 3, (0, 8, 1, 9, 2, 10, 3, 11), (4, 12, 5, 13, 6, 14, 7, 15))
            } else {
                TRANSPOSE_SQUARE(Four, 4, 2, (0, 4, 1, 5), (2, 6, 3, 7))
            }
        }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; column++)
            memcpy(out.start + column * out.stride + row * size, in.start + row * in.stride + column * size, size);
}

// `rows` and `columns` are those of `in`.
EXPORTED int reloom_transpose(const Matrix *out, const Matrix *in, int64_t rows, int64_t columns) {
    in->kind == FLOAT32 ? transpose(4, *out, *in, rows, columns) : transpose(2, *out, *in, rows, columns);
    return 1;
}
