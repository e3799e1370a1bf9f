// Casts, sums, quantised codes and transposes of a conversion's blocks. ../../tensor/compiled.py calls these.
// Each gives the bits that its NumPy form does, so the compiler may not fuse a product into a sum.
// One that meets NaN or infinity says so, and leaves that block to NumPy, which words the refusal.
#include <stdint.h>
#include <string.h>
#include <unistd.h>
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
typedef uint16_t Sixteen __attribute__((vector_size(32)));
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

// This is the usual dequantising, sixteen values at a time. It gives the column that it came to, and stops early
// at anything that is not finite.
INLINE int64_t fp8_to_bfloat16(char *target, const char *source, float scale, int64_t at, int64_t stop) {
#ifdef __x86_64__
    const float factor = 256 * scale;
    if (!(__builtin_fabsf(factor) < 1e37f)) return at;
    for (; at + 2 * LANES <= stop; at += 2 * LANES) {
        const __m128i codes = _mm_loadu_si128((const __m128i *)(source + at));
        if (_mm_movemask_epi8(_mm_cmpeq_epi8(codes | _mm_set1_epi8(-128), _mm_set1_epi8(-1)))) break;
        const __m256i halves = (__m256i)((Sixteen)_mm256_cvtepi8_epi16(codes) << 7 & 0xbfff);
        Words low = (Words)(from_half((Halves)_mm256_castsi256_si128(halves)) * factor);
        Words high = (Words)(from_half((Halves)_mm256_extracti128_si256(halves, 1)) * factor);
        low = (low + 0x7fff + (low >> 16 & 1)) >> 16, high = (high + 0x7fff + (high >> 16 & 1)) >> 16;
        const __m256i both = _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)low, (__m256i)high), 0xd8);
        _mm256_storeu_si256((__m256i *)(target + 2 * at), both);
    }
#endif
    return at;
}

INLINE int scaled(int to, int from, Matrix out, Matrix in, Matrix scales, int64_t rows, int64_t columns) {
    Integers peak = {0};
    for (int64_t row = 0; row < rows; row++) {
        const char *source = in.start + row * in.stride;
        char *target = out.start + row * out.stride;
        EACH_GROUP(scales, row, columns, {
            if (from == FLOAT8 && to == BFLOAT16) first = fp8_to_bfloat16(target, source, scale, first, stop);
            EACH_VECTOR(first, stop, {
                Floats x = load(source + at * size_of(from), from, lanes);
                if (from == FLOAT8) x *= scale;
                peak = larger(peak, magnitude(x));
                store(target + at * size_of(to), to, lanes, x);
            });
        })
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

#ifdef __x86_64__
// Only the reported error is summed so, and its last bits do not matter.
INLINE Floats plus_square(Floats sum, Floats x) { return (Floats)_mm256_fmadd_ps((__m256)x, (__m256)x, (__m256)sum); }
INLINE void put_codes(char *at, const Words *codes, const Floats *signs) {
#define PACKED(x) \
    _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]))
    __m256i all = PACKED(codes) | (PACKED(signs) & _mm256_set1_epi8(-128));
    _mm256_storeu_si256((__m256i *)at, _mm256_permutevar8x32_epi32(all, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
#else
INLINE Floats plus_square(Floats sum, Floats x) { return sum + x * x; }
INLINE void put_codes(char *at, const Words *codes, const Floats *signs) {
    for (int n = 0; n < AT_ONCE; n++) {
        Bytes bytes = packed(narrowed(codes[n] | ((Words)signs[n] >> 31 << 7)));
        memcpy(at + n * LANES, &bytes, LANES);
    }
}
#endif

// It rounds by adding a power of two that is so large that the sum keeps only FP8's bits. See quant/scaling.py.
INLINE Words unsigned_fp8(Floats x, float scale, Floats *errors, Floats *lengths) {
    Floats share = (Floats)magnitude(x) / scale;
    Words power = (Words)larger((Integers)share, (Integers){0} + ((127 - 6) << 23)) & 0x7f800000;
    Floats large = (Floats)(power + (power >> 20) + ((20 << 23) - 121 * 8)), total = share + large;
    *errors = plus_square(*errors, (total - large - share) * scale), *lengths = plus_square(*lengths, x);
    return (Words)total & 0x7f;
}

INLINE int to_fp8(int from, Matrix out, Matrix in, Matrix scales, double *squares, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        const char *source = in.start + row * in.stride;
        char *target = out.start + row * out.stride;
        Floats errors = {0}, lengths = {0};
        EACH_GROUP(scales, row, columns, {
            for (; first + AT_ONCE * LANES <= stop; first += AT_ONCE * LANES) {
                Floats x[AT_ONCE];
                Words codes[AT_ONCE];
                UNROLLED for (int n = 0; n < AT_ONCE; n++) {
                    x[n] = load(source + (first + n * LANES) * size_of(from), from, LANES);
                    codes[n] = unsigned_fp8(x[n], scale, &errors, &lengths);
                }
                put_codes(target + first, codes, x);
            }
            EACH_VECTOR(first, stop, {
                Floats x = load(source + at * size_of(from), from, lanes);
                Bytes codes = packed(narrowed(unsigned_fp8(x, scale, &errors, &lengths) | ((Words)x >> 31 << 7)));
                memcpy(target + at, &codes, lanes);
            });
        })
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

#ifdef __x86_64__
INLINE void put_nibbles(char *at, const Words *codes) {
    const __m256i pairs = _mm256_maddubs_epi16(PACKED(codes), _mm256_set1_epi16(16 << 8 | 1));
    const __m256i bytes = _mm256_packus_epi16(pairs, pairs);
    _mm_storeu_si128((__m128i *)at, _mm_unpacklo_epi16(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
}
INLINE Sixteen larger_halves(Sixteen a, Sixteen b) { return (Sixteen)_mm256_max_epu16((__m256i)a, (__m256i)b); }
INLINE uint16_t greatest_half(Sixteen x) {
    __m128i most = _mm_max_epu16(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    return ~_mm_cvtsi128_si32(_mm_minpos_epu16(~most));
}
INLINE Integers smaller(Integers a, Integers b) { return (Integers)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE uint32_t joined_nibbles(Words x) {
    __m128i pairs = _mm_madd_epi16((__m128i)narrowed(x), _mm_set1_epi32(16 << 16 | 1));
    return _mm_cvtsi128_si32(_mm_shuffle_epi8(pairs, _mm_set1_epi32(0x0c080400)));
}
#else
INLINE Sixteen larger_halves(Sixteen a, Sixteen b) { return (a & (Sixteen)(a > b)) | (b & (Sixteen)(a <= b)); }
INLINE uint16_t greatest_half(Sixteen x) {
    uint16_t most = 0;
    for (int lane = 0; lane < 2 * LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}
INLINE Integers smaller(Integers a, Integers b) { return (a & (a < b)) | (b & (a >= b)); }
INLINE uint32_t joined_nibbles(Words x) {
    uint32_t word = 0;
    for (int lane = 0; lane < LANES; lane++) word |= x[lane] << 4 * lane;
    return word;
}
INLINE void put_nibbles(char *at, const Words *codes) {
    for (int n = 0; n < AT_ONCE; n++) {
        const uint32_t word = joined_nibbles(codes[n]);
        memcpy(at + n * sizeof word, &word, sizeof word);
    }
}
#endif

// Magnitudes are compared as integers, which are in the same order, with NaN above all.
INLINE void peak_of(int size, char *target, const char *source, int64_t stride, int64_t rows, int64_t bytes) {
    Words most = {0};
    for (int64_t row = 0; row < rows; row++, source += stride) {
#define TAKE(count) \
    { \
        Words x = {0}; \
        memcpy(&x, source + at, count); \
        most = size == 4 ? (Words)larger((Integers)most, magnitude((Floats)x)) \
                         : (Words)larger_halves((Sixteen)most, (Sixteen)x & 0x7fff); \
    }
        int64_t at = 0;
        for (; at + 32 <= bytes; at += 32) TAKE(32)
        if (at < bytes) TAKE((bytes - at) & 31)
    }
    if (size == 4) *(int32_t *)target = greatest((Integers)most);
    if (size == 2) *(uint16_t *)target = greatest_half((Sixteen)most);
}

INLINE void peaks(int size, Matrix out, Matrix in, int64_t height, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += height) {
        char *target = out.start + row / height * out.stride;
        int64_t first = 0;
        if (height == 1 && out.width * size == 32)  // NVFP4's groups are one vector each, which needs no loop.
            for (; first + out.width <= columns; first += out.width, target += size)
                peak_of(size, target, in.start + row * in.stride + first * size, 0, 1, 32);
        for (; first < columns; first += out.width, target += size) {
            const int64_t width = columns - first < out.width ? columns - first : out.width;
            peak_of(size, target, in.start + row * in.stride + first * size, in.stride, height, width * size);
        }
    }
}

// `out` gets the greatest magnitude in each group of `out->width` columns. `height` is 1 or `rows`.
EXPORTED int reloom_peaks(const Matrix *out, const Matrix *in, int64_t height, int64_t rows, int64_t columns) {
    if (in->kind == FLOAT32) peaks(4, *out, *in, height, rows, columns);
    else if (height == 1) peaks(2, *out, *in, 1, rows, columns);
    else peaks(2, *out, *in, height, rows, columns);
    return 1;
}

// It tells whether the two have the same bits, and only finite values.
EXPORTED int reloom_compare(const Matrix *one, const Matrix *other, int64_t bytes) {
    const uint32_t exponents = one->kind == FLOAT32 ? 0x7f800000 : one->kind == BFLOAT16 ? 0x7f807f80 : 0x7c007c00;
    const char *left = one->start, *right = other->start;
    Words unequal = {0};
    Sixteen most = {0};
#define COMPARE(count) \
    { \
        Words x = {0}, y = {0}; \
        memcpy(&x, left + at, count), memcpy(&y, right + at, count); \
        unequal |= x ^ y, most = larger_halves(most, (Sixteen)(x & exponents)); \
    }
    int64_t at = 0;
    for (; at + 32 <= bytes; at += 32) COMPARE(32)
    if (at < bytes) COMPARE((bytes - at) & 31)
    return !greatest_half((Sixteen)unequal) && greatest_half(most) != exponents >> 16;
}

INLINE Words nibbles(int is_float, Floats x, float scale, Floats *errors, Floats *lengths) {
    const Integers one = (Integers){0} + (127 << 23), six = (Integers)((Floats){0} + 6.0f);
    Floats total, lost;
    Words codes;
    if (is_float) {  // It rounds as `to_fp8` does.
        Floats size = (Floats)magnitude(x);
        Integers share = smaller((Integers)(size / scale), six);
        Words exponents = (Words)larger(share, one) >> 23;
        Floats large = (Floats)((exponents << 23) + (exponents << 1) + ((22 << 23) - 127 * 2));
        total = (Floats)share + large, lost = (total - large) * scale - size;
        codes = ((Words)total & 7) | ((Words)x >> 31 << 3);
    } else {  // The sum keeps only whole numbers, and its lowest bits start at 8.
        total = x / scale + 12582920.0f, lost = (total - 12582920.0f) * scale - x;
        codes = (Words)total & 15;
    }
    *errors = plus_square(*errors, lost), *lengths = plus_square(*lengths, x);
    return codes;
}

// Each group is a whole number of vectors. The first of two codes takes the low half of their byte.
INLINE int to_nibbles(
    int from, int is_float, Matrix out, Matrix in, Matrix scales, double *squares, int64_t rows, int64_t columns
) {
    for (int64_t row = 0; row < rows; row++) {
        const char *source = in.start + row * in.stride;
        const float *scale = (const float *)(scales.start + row * scales.stride);
        char *target = out.start + row * out.stride;
        Floats errors = {0}, lengths = {0};
        int64_t at = 0;
        if (scales.width == 2 * LANES && !scales.skip)  // NVFP4's groups go two at a time.
            for (; at + AT_ONCE * LANES <= columns; at += AT_ONCE * LANES, scale += 2) {
                Words codes[AT_ONCE];
                UNROLLED for (int n = 0; n < AT_ONCE; n++) {
                    Floats x = load(source + (at + n * LANES) * size_of(from), from, LANES);
                    codes[n] = nibbles(is_float, x, scale[n / 2], &errors, &lengths);
                }
                put_nibbles(target + at / 2, codes);
            }
        for (int64_t stop = at + scales.width - scales.skip; at < columns; stop += scales.width, scale++)
            for (const float own = *scale; at < stop && at < columns; at += LANES) {
                Floats x = load(source + at * size_of(from), from, LANES);
                const uint32_t word = joined_nibbles(nibbles(is_float, x, own, &errors, &lengths));
                memcpy(target + at / 2, &word, sizeof word);
            }
        for (int lane = 0; lane < LANES; lane++) squares[0] += errors[lane], squares[1] += lengths[lane];
    }
    return 1;
}

// The codes are FP4 if `out->kind` is set, and else INT4 plus 8. It adds to `squares` as `reloom_to_fp8` does.
EXPORTED int reloom_to_nibbles(
    const Matrix *out, const Matrix *in, const Matrix *scales, double *squares, int64_t rows, int64_t columns
) {
    return out->kind ? FOR_KIND(in->kind, to_nibbles, 1, *out, *in, *scales, squares, rows, columns)
                     : FOR_KIND(in->kind, to_nibbles, 0, *out, *in, *scales, squares, rows, columns);
}

INLINE int from_nibbles(int to, int is_float, Matrix out, Matrix in, Matrix scales, int64_t rows, int64_t columns) {
    Integers peak = {0};
    for (int64_t row = 0; row < rows; row++) {
        const char *source = in.start + row * in.stride;
        char *target = out.start + row * out.stride;
        EACH_GROUP(scales, row, columns, for (int64_t at = first; at < stop; at += LANES) {
            uint32_t word;
            memcpy(&word, source + at / 2, sizeof word);
            Words codes = ((Words){0} + word) >> (Words){0, 4, 8, 12, 16, 20, 24, 28} & 15;
            // FP4's fields fit in float16's, with another bias.
            Floats x = is_float ? from_half(narrowed((codes & 8) << 12 | (codes & 7) << 9)) * 16384.0f
                                : __builtin_convertvector((Integers)codes - 8, Floats);
            x *= scale;
            peak = larger(peak, magnitude(x));
            store(target + at * size_of(to), to, LANES, x);
        })
    }
    return is_in_range(peak, to);
}

EXPORTED int reloom_from_nibbles(const Matrix *out, const Matrix *in, const Matrix *scales, int64_t rows, int64_t columns) {
    return in->kind ? FOR_KIND(out->kind, from_nibbles, 1, *out, *in, *scales, rows, columns)
                    : FOR_KIND(out->kind, from_nibbles, 0, *out, *in, *scales, rows, columns);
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

#ifdef __clang__
#define SHUFFLED(Vector, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(Vector, a, b, ...) __builtin_shuffle(a, b, (Vector){__VA_ARGS__})
#endif

#ifdef __x86_64__
INLINE Words two_rows(const char *upper, const char *lower) {
    const __m128i first = _mm_loadu_si128((const __m128i *)upper), second = _mm_loadu_si128((const __m128i *)lower);
    return (Words)_mm256_inserti128_si256(_mm256_castsi128_si256(first), second, 1);
}
#else
INLINE Words two_rows(const char *upper, const char *lower) {
    Words both;
    memcpy(&both, upper, 16), memcpy((char *)&both + 16, lower, 16);
    return both;
}
#endif

// Interleaving the two halves of a square's rows, as often as halving its side takes, transposes it.
// The upper half of each vector holds the square below.
#define TRANSPOSE_SQUARES(Vector, SIDE, PASSES, LOW, HIGH) \
    Vector a[SIDE], b[SIDE]; \
    UNROLLED for (int n = 0; n < SIDE; n++) \
        a[n] = (Vector)two_rows(source + n * in.stride, source + (n + SIDE) * in.stride); \
    UNROLLED for (int pass = 0; pass < PASSES; pass++) { \
        UNROLLED for (int n = 0; n < SIDE / 2; n++) { \
            b[2 * n] = SHUFFLED(Vector, a[n], a[n + SIDE / 2], UNPACKED LOW); \
            b[2 * n + 1] = SHUFFLED(Vector, a[n], a[n + SIDE / 2], UNPACKED HIGH); \
        } \
        UNROLLED for (int n = 0; n < SIDE; n++) a[n] = b[n]; \
    } \
    UNROLLED for (int n = 0; n < SIDE; n++) memcpy(target + n * out.stride, a + n, 32);
#define UNPACKED(...) __VA_ARGS__

INLINE void transpose(int size, Matrix out, Matrix in, int64_t rows, int64_t columns) {
    const int64_t side = 16 / size, whole_rows = rows - rows % (2 * side), whole_columns = columns - columns % side;
    for (int64_t column = 0; column < whole_columns; column += side)
        for (int64_t row = 0; row < whole_rows; row += 2 * side) {
            const char *source = in.start + row * in.stride + column * size;
            char *target = out.start + column * out.stride + row * size;
            if (size == 2) {
                TRANSPOSE_SQUARES(
                    Sixteen, 8, 3, (0, 16, 1, 17, 2, 18, 3, 19, 8, 24, 9, 25, 10, 26, 11, 27),
                    (4, 20, 5, 21, 6, 22, 7, 23, 12, 28, 13, 29, 14, 30, 15, 31)
                )
            } else {
                TRANSPOSE_SQUARES(Words, 4, 2, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15))
            }
        }
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; column++)
            memcpy(out.start + column * out.stride + row * size, in.start + row * in.stride + column * size, size);
}

// Reads rows of `bytes` each that lie `step` apart in a file. The caller finds the cause of a short read.
EXPORTED int reloom_read_rows(const Matrix *out, int file, int64_t offset, int64_t step, int64_t rows, int64_t bytes) {
    for (int64_t row = 0; row < rows; row++)
        if (pread(file, out->start + row * out->stride, bytes, offset + row * step) != bytes) return 0;
    return 1;
}

// `rows` and `columns` are those of `in`.
EXPORTED int reloom_transpose(const Matrix *out, const Matrix *in, int64_t rows, int64_t columns) {
    in->kind == FLOAT32 ? transpose(4, *out, *in, rows, columns) : transpose(2, *out, *in, rows, columns);
    return 1;
}
