/* The inner loops for x86-64 processors that have AVX2. */
#include "kernels.h"

#ifdef HAS_AVX2
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx2")
#endif

#include "colour.h"

#ifdef _MSC_VER
#define ALWAYS_INLINE static __forceinline
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#endif

static inline __m256i weight_pair(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, 4);
    return _mm256_set1_epi32(pair);
}

/* Sums of products with the two parts of the weights. */
typedef struct {
    __m256i high, low;
} Sum;

static inline Sum no_sum(void) { return (Sum){_mm256_setzero_si256(), _mm256_set1_epi32(HALF)}; }

static inline Sum add_pairs(Sum sum, __m256i pairs, __m256i high, __m256i low) {
    return (Sum){_mm256_add_epi32(sum.high, _mm256_madd_epi16(pairs, high)),
                 _mm256_add_epi32(sum.low, _mm256_madd_epi16(pairs, low))};
}

static inline __m256i total(Sum sum) {
    __m256i whole = _mm256_add_epi32(_mm256_slli_epi32(sum.high, LOW_BITS), sum.low);
    return _mm256_srai_epi32(whole, WEIGHT_BITS);
}

static inline __m256i to_bytes(Sum a, Sum b, Sum c, Sum d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(total(a), total(b)),
                               _mm256_packs_epi32(total(c), total(d)));
}

/* Output `x` of two rows, one in each half. */
ALWAYS_INLINE Sum convolve(const uint8_t *upper, const uint8_t *lower, Weights weights, int x,
                           int taps) {
    const __m256i first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
    const __m256i second = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1));
    const int16_t *high = weights.high + (size_t)x * taps, *low = weights.low + (size_t)x * taps;
    const ptrdiff_t start = 4 * (ptrdiff_t)weights.starts[x];
    Sum sum = no_sum();
    int tap = 0;
    for (; tap + 4 <= taps; tap += 4) {
        __m256i in = _mm256_set_m128i(_mm_loadu_si128((const void *)(lower + start + 4 * tap)),
                                      _mm_loadu_si128((const void *)(upper + start + 4 * tap)));
        sum = add_pairs(sum, _mm256_shuffle_epi8(in, first), weight_pair(high + tap),
                        weight_pair(low + tap));
        sum = add_pairs(sum, _mm256_shuffle_epi8(in, second), weight_pair(high + tap + 2),
                        weight_pair(low + tap + 2));
    }
    if (tap < taps) {
        __m256i in = _mm256_set_m128i(_mm_loadl_epi64((const void *)(lower + start + 4 * tap)),
                                      _mm_loadl_epi64((const void *)(upper + start + 4 * tap)));
        sum = add_pairs(sum, _mm256_shuffle_epi8(in, first), weight_pair(high + tap),
                        weight_pair(low + tap));
    }
    return sum;
}

/* A last row or last pixels that are left over are done together with some done before. */
ALWAYS_INLINE void horizontal_by(Pixels source, Pixels target, Weights weights, int taps) {
    for (int y = 0; y < target.height; y += 2) {
        int next = least(y + 1, target.height - 1);
        const uint8_t *upper = source.data + y * source.stride;
        const uint8_t *lower = source.data + next * source.stride;
        for (int start = 0; start < target.width; start += 4) {
            int x = least(start, target.width - 4);
            __m256i out = to_bytes(convolve(upper, lower, weights, x, taps),
                                   convolve(upper, lower, weights, x + 1, taps),
                                   convolve(upper, lower, weights, x + 2, taps),
                                   convolve(upper, lower, weights, x + 3, taps));
            _mm_storeu_si128((void *)(target.data + y * target.stride + 4 * x),
                             _mm256_castsi256_si128(out));
            _mm_storeu_si128((void *)(target.data + next * target.stride + 4 * x),
                             _mm256_extracti128_si256(out, 1));
        }
    }
}

/* With a constant count of taps, the compiler unrolls their loop. */
static void horizontal(Pixels source, Pixels target, const Weights *weights) {
    if (weights->taps % 2 || target.width < 4) PORTABLE.horizontal(source, target, weights);
    else if (weights->taps == 2) horizontal_by(source, target, *weights, 2);
    else if (weights->taps == 4) horizontal_by(source, target, *weights, 4);
    else if (weights->taps == 6) horizontal_by(source, target, *weights, 6);
    else horizontal_by(source, target, *weights, weights->taps);
}

static void vertical(Pixels source, Pixels target, const Weights *weights) {
    const int taps = weights->taps;
    const __m256i zero = _mm256_setzero_si256();
    if (taps % 2 || target.width < 8) {
        PORTABLE.vertical(source, target, weights);
        return;
    }
    for (int y = 0; y < target.height; y++) {
        const int16_t *highs = weights->high + (size_t)y * taps;
        const int16_t *lows = weights->low + (size_t)y * taps;
        const uint8_t *top = source.data + weights->starts[y] * source.stride;
        for (int start = 0; start < target.width; start += 8) {
            int x = least(start, target.width - 8);
            Sum a = no_sum(), b = a, c = a, d = a;
            for (int tap = 0; tap < taps; tap += 2) {
                const uint8_t *in = top + tap * source.stride + 4 * x;
                __m256i upper = _mm256_loadu_si256((const void *)in);
                __m256i lower = _mm256_loadu_si256((const void *)(in + source.stride));
                __m256i left = _mm256_unpacklo_epi8(upper, lower);
                __m256i right = _mm256_unpackhi_epi8(upper, lower);
                __m256i high = weight_pair(highs + tap), low = weight_pair(lows + tap);
                a = add_pairs(a, _mm256_unpacklo_epi8(left, zero), high, low);
                b = add_pairs(b, _mm256_unpackhi_epi8(left, zero), high, low);
                c = add_pairs(c, _mm256_unpacklo_epi8(right, zero), high, low);
                d = add_pairs(d, _mm256_unpackhi_epi8(right, zero), high, low);
            }
            _mm256_storeu_si256((void *)(target.data + y * target.stride + 4 * x),
                                to_bytes(a, b, c, d));
        }
    }
}

static inline __m256i item(const uint32_t *table, uint8_t index) {
    return _mm256_set1_epi32((int32_t)table[index]);
}

static inline __m256i four_items(const uint32_t *table, const uint8_t *in, ptrdiff_t step) {
    return _mm256_blend_epi32(
        _mm256_blend_epi32(item(table, in[0]), item(table, in[step]), 0x22),
        _mm256_blend_epi32(item(table, in[2 * step]), item(table, in[3 * step]), 0x88), 0xCC);
}

/* The gather instruction takes three times as long as this on many of Intel's processors. */
static inline __m256i eight_items(const uint32_t *table, const uint8_t *in, ptrdiff_t step) {
    return _mm256_blend_epi32(four_items(table, in, step), four_items(table, in + 4 * step, step),
                              0xF0);
}

static void lookup_words(const uint8_t *source, ptrdiff_t step, const uint32_t *table,
                         uint32_t *target, ptrdiff_t count) {
    ptrdiff_t at = 0;
    for (; at + 8 <= count; at += 8)
        _mm256_storeu_si256((void *)(target + at), eight_items(table, source + at * step, step));
    for (; at < count; at++) target[at] = table[source[at * step]];
}

static void lookup_far(const uint8_t *source, ptrdiff_t step, const uint32_t *table,
                       uint32_t *target, ptrdiff_t count) {
    ptrdiff_t at = 0;
    for (; (uintptr_t)target % 64 == 0 && count % 16 == 0 && at < count; at += 8)
        _mm256_stream_si256((void *)(target + at), eight_items(table, source + at * step, step));
    if (!at) lookup_words(source, step, table, target, count);
}

static void fence(void) { _mm_sfence(); }

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

static const Version AVX2 = {
    "avx2", horizontal, vertical, grey, luma_sum, saturate, shift_hue, lookup_words,
    lookup_far, fence,
};

#ifdef _MSC_VER
#include <windows.h>
#define SUPPORTS_AVX2 IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE)
#else
#define SUPPORTS_AVX2 __builtin_cpu_supports("avx2")
#endif

const Version *vector_version(void) { return SUPPORTS_AVX2 ? &AVX2 : NULL; }
#endif
