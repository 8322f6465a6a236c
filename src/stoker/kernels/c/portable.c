/* The inner loops for any processor. The other versions fall back on these for narrow images. */
#include "filters.h"
#include "warp.h"

static inline uint8_t rounded(int32_t sum) {
    return (uint8_t)most(0, least(255, sum >> WEIGHT_BITS));
}

static void horizontal(Pixels source, Pixels target, const Weights *weights) {
    for (int y = 0; y < target.height; y++) {
        const int32_t *weight = weights->whole;
        for (int x = 0; x < target.width; x++) {
            const uint8_t *in = source.data + y * source.stride + 4 * weights->starts[x];
            int32_t red = HALF, green = HALF, blue = HALF;
            for (int tap = 0; tap < weights->taps; tap++, in += 4, weight++) {
                red += in[0] * *weight;
                green += in[1] * *weight;
                blue += in[2] * *weight;
            }
            store_colour(target.data + y * target.stride, x, rounded(red), rounded(green),
                         rounded(blue));
        }
    }
}

#define RUN 256

static void vertical(Pixels source, Pixels target, const Weights *weights) {
    for (int y = 0; y < target.height; y++) {
        const int32_t *weight = weights->whole + (size_t)y * weights->taps;
        for (int start = 0; start < 4 * target.width; start += RUN) {
            const uint8_t *in = source.data + weights->starts[y] * source.stride + start;
            uint8_t *out = target.data + y * target.stride + start;
            int count = least(RUN, 4 * target.width - start);
            int32_t sums[RUN];
            for (int at = 0; at < count; at++) sums[at] = HALF;
            for (int tap = 0; tap < weights->taps; tap++)
                for (int at = 0; at < count; at++)
                    sums[at] += in[tap * source.stride + at] * weight[tap];
            for (int at = 0; at < count; at++) out[at] = rounded(sums[at]);
        }
    }
}

void box_row(const uint8_t *const *rows, int taps, uint32_t inner, uint32_t outer,
             uint8_t *restrict target, int count) {
    for (ptrdiff_t start = 0; start < count; start += RUN) {
        const uint8_t *first = rows[0] + start, *last = rows[taps - 1] + start;
        ptrdiff_t length = least(RUN, count - (int)start);
        uint16_t sums[RUN];
        for (ptrdiff_t at = 0; at < length; at++) sums[at] = rows[1][start + at];
        for (int tap = 2; tap < taps - 1; tap += 2) {
            const uint8_t *one = rows[tap] + start, *other = rows[tap + 1] + start;
            for (ptrdiff_t at = 0; at < length; at++) sums[at] += one[at] + other[at];
        }
        for (ptrdiff_t at = 0; at < length; at++)
            target[start + at] =
                (uint8_t)((sums[at] * inner + (first[at] + last[at]) * outer + (1u << 23)) >> 24);
    }
}

static void lookup_words(const uint8_t *source, ptrdiff_t step, const uint32_t *table,
                         uint32_t *target, ptrdiff_t count) {
    ptrdiff_t at = 0;
    for (; at + 4 <= count; at += 4) {
        const uint8_t *in = source + at * step;
        uint32_t words[] = {table[in[0]], table[in[step]], table[in[2 * step]], table[in[3 * step]]};
        memcpy(target + at, words, sizeof words);
    }
    for (; at < count; at++) target[at] = table[source[at * step]];
}

const Version PORTABLE = {
    "portable", horizontal, vertical, grey, luma_sum, saturate, shift_hue, blend_row,
    box_row, convolve_row, warp_run, widen_row, narrow_row, lookup_words, NULL, NULL,
    shuffle_block,
};

#if !defined(HAS_AVX2) && !defined(HAS_NEON)
const Version *vector_version(void) { return NULL; }
#endif
