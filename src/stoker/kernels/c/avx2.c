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

#include "filters.h"
#include "warp.h"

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

ALWAYS_INLINE void vertical_by(Pixels source, Pixels target, Weights weights, int taps) {
    const __m256i zero = _mm256_setzero_si256();
    for (int y = 0; y < target.height; y++) {
        const int16_t *highs = weights.high + (size_t)y * taps;
        const int16_t *lows = weights.low + (size_t)y * taps;
        const uint8_t *top = source.data + weights.starts[y] * source.stride;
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

static void vertical(Pixels source, Pixels target, const Weights *weights) {
    if (weights->taps % 2 || target.width < 8) PORTABLE.vertical(source, target, weights);
    else if (weights->taps == 2) vertical_by(source, target, *weights, 2);
    else if (weights->taps == 4) vertical_by(source, target, *weights, 4);
    else vertical_by(source, target, *weights, weights->taps);
}

typedef struct {
    __m256i high, low;
} Halves;

static inline Halves halves(uint32_t weight) {
    return (Halves){_mm256_set1_epi16((int16_t)(weight >> 16)), _mm256_set1_epi16((int16_t)weight)};
}

static inline Halves product(__m256i values, Halves weight) {
    return (Halves){_mm256_add_epi16(_mm256_mullo_epi16(values, weight.high),
                                     _mm256_mulhi_epu16(values, weight.low)),
                    _mm256_mullo_epi16(values, weight.low)};
}

/* The top byte of a + b + 2^23. The lower halves carry if their mean, rounded down, is 2^15 up. */
static inline __m256i top_byte(Halves a, Halves b) {
    __m256i mean = _mm256_add_epi16(_mm256_and_si256(a.low, b.low),
                                    _mm256_srli_epi16(_mm256_xor_si256(a.low, b.low), 1));
    __m256i rest = _mm256_add_epi16(_mm256_srli_epi16(mean, 15), _mm256_set1_epi16(128));
    return _mm256_srli_epi16(_mm256_add_epi16(_mm256_add_epi16(a.high, b.high), rest), 8);
}

/* Sums of the even and of the odd bytes, in 16 bits each. */
static inline void add_bytes(const uint8_t *bytes, __m256i sums[2]) {
    __m256i in = _mm256_loadu_si256((const void *)bytes);
    sums[0] = _mm256_add_epi16(sums[0], _mm256_and_si256(in, _mm256_set1_epi16(255)));
    sums[1] = _mm256_add_epi16(sums[1], _mm256_srli_epi16(in, 8));
}

ALWAYS_INLINE void box_by(const uint8_t *const *restrict rows, int taps, Halves inner, Halves outer,
                          uint8_t *restrict target, int count) {
    const __m256i zero = _mm256_setzero_si256();
    for (int start = 0; start < count; start += 32) {
        ptrdiff_t at = least(start, count - 32);
        __m256i sums[] = {zero, zero}, ends[] = {zero, zero};
        add_bytes(rows[0] + at, ends);
        add_bytes(rows[taps - 1] + at, ends);
        for (int tap = 1; tap < taps - 1; tap++) add_bytes(rows[tap] + at, sums);
        __m256i even = top_byte(product(sums[0], inner), product(ends[0], outer));
        __m256i odd = top_byte(product(sums[1], inner), product(ends[1], outer));
        _mm256_storeu_si256((void *)(target + at), _mm256_or_si256(even, _mm256_slli_epi16(odd, 8)));
    }
}

static void box(const uint8_t *const *rows, int taps, uint32_t inner, uint32_t outer,
                uint8_t *target, int count) {
    if (count < 32) box_row(rows, taps, inner, outer, target, count);
    else if (taps == 3) box_by(rows, 3, halves(inner), halves(outer), target, count);
    else if (taps == 5) box_by(rows, 5, halves(inner), halves(outer), target, count);
    else box_by(rows, taps, halves(inner), halves(outer), target, count);
}

/* Both of these move eight pixels at a time, and reach into the two after those. */
static void widen(const uint8_t *source, uint8_t *target, int count) {
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1));
    for (; count >= 10; count -= 8, source += 24, target += 32) {
        __m256i in = _mm256_set_m128i(_mm_loadu_si128((const void *)(source + 12)),
                                      _mm_loadu_si128((const void *)source));
        _mm256_storeu_si256((void *)target, _mm256_shuffle_epi8(in, order));
    }
    widen_row(source, target, count);
}

static void narrow(const uint8_t *source, uint8_t *target, int count) {
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    for (; count >= 10; count -= 8, source += 32, target += 24) {
        __m256i out = _mm256_shuffle_epi8(_mm256_loadu_si256((const void *)source), order);
        _mm_storeu_si128((void *)target, _mm256_castsi256_si128(out));
        _mm_storeu_si128((void *)(target + 12), _mm256_extracti128_si256(out, 1));
    }
    narrow_row(source, target, count);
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

static void shuffle(const uint8_t *source, const uint8_t *order, uint8_t *target, ptrdiff_t gap) {
    __m128i in[3];
    for (int at = 0; at < 3; at++) in[at] = _mm_loadu_si128((const void *)(source + BLOCK * at));
    for (int part = 0; part < 3; part++) {
        __m128i wanted = _mm_loadu_si128((const void *)(order + BLOCK * part));
        __m128i out = _mm_shuffle_epi8(in[0], wanted); /* which reads an index's low four bits */
        for (int at = 1; at < 3; at++)
            out = _mm_blendv_epi8(out, _mm_shuffle_epi8(in[at], wanted),
                                  _mm_cmpgt_epi8(wanted, _mm_set1_epi8((char)(BLOCK * at - 1))));
        _mm_storeu_si128((void *)(target + part * gap), out);
    }
}

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

static const Version AVX2 = {
    "avx2", horizontal, vertical, grey, luma_sum, saturate, shift_hue, blend_row,
    box, convolve_row, warp_run, widen, narrow, lookup_words, lookup_far, fence, shuffle,
};

#ifdef _MSC_VER
#include <windows.h>
#define SUPPORTS_AVX2 IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE)
#else
#define SUPPORTS_AVX2 __builtin_cpu_supports("avx2")
#endif

const Version *vector_version(void) { return SUPPORTS_AVX2 ? &AVX2 : NULL; }
#endif
