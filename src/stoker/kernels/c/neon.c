/* The inner loops for 64-bit ARM, which always has NEON. */
#include "kernels.h"

#ifdef HAS_NEON
#include <arm_neon.h>

#include "filters.h"
#include "warp.h"

static inline int32x4_t lower_half(uint16x8_t values) {
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(values)));
}

static inline int32x4_t upper_half(uint16x8_t values) {
    return vreinterpretq_s32_u32(vmovl_high_u16(values));
}

static inline uint8x8_t to_bytes(int32x4_t a, int32x4_t b) {
    return vqmovn_u16(vcombine_u16(vqmovun_s32(vshrq_n_s32(a, WEIGHT_BITS)),
                                   vqmovun_s32(vshrq_n_s32(b, WEIGHT_BITS))));
}

static inline int32x4_t convolve(const uint8_t *row, Weights weights, int x) {
    const uint8_t *in = row + 4 * weights.starts[x];
    const int32_t *weight = weights.whole + (size_t)x * weights.taps;
    int32x4_t even = vdupq_n_s32(HALF), odd = vdupq_n_s32(0);
    for (int tap = 0; tap < weights.taps; tap += 2) {
        uint16x8_t pair = vmovl_u8(vld1_u8(in + 4 * tap));
        even = vmlaq_n_s32(even, lower_half(pair), weight[tap]);
        odd = vmlaq_n_s32(odd, upper_half(pair), weight[tap + 1]);
    }
    return vaddq_s32(even, odd);
}

/* Pixels that are left over are done together with some done before. */
static void horizontal(Pixels source, Pixels target, const Weights *weights) {
    const Weights own = *weights;
    if (own.taps % 2 || target.width < 2) {
        PORTABLE.horizontal(source, target, weights);
        return;
    }
    for (int y = 0; y < target.height; y++) {
        const uint8_t *row = source.data + y * source.stride;
        for (int start = 0; start < target.width; start += 2) {
            int x = least(start, target.width - 2);
            vst1_u8(target.data + y * target.stride + 4 * x,
                    to_bytes(convolve(row, own, x), convolve(row, own, x + 1)));
        }
    }
}

static void vertical(Pixels source, Pixels target, const Weights *weights) {
    const int taps = weights->taps;
    if (target.width < 4) {
        PORTABLE.vertical(source, target, weights);
        return;
    }
    for (int y = 0; y < target.height; y++) {
        const int32_t *weight = weights->whole + (size_t)y * taps;
        const uint8_t *top = source.data + weights->starts[y] * source.stride;
        for (int start = 0; start < target.width; start += 4) {
            int x = least(start, target.width - 4);
            int32x4_t a = vdupq_n_s32(HALF), b = a, c = a, d = a;
            for (int tap = 0; tap < taps; tap++) {
                uint8x16_t in = vld1q_u8(top + tap * source.stride + 4 * x);
                uint16x8_t left = vmovl_u8(vget_low_u8(in)), right = vmovl_high_u8(in);
                a = vmlaq_n_s32(a, lower_half(left), weight[tap]);
                b = vmlaq_n_s32(b, upper_half(left), weight[tap]);
                c = vmlaq_n_s32(c, lower_half(right), weight[tap]);
                d = vmlaq_n_s32(d, upper_half(right), weight[tap]);
            }
            vst1q_u8(target.data + y * target.stride + 4 * x,
                     vcombine_u8(to_bytes(a, b), to_bytes(c, d)));
        }
    }
}

/* NEON has no gather, so this loads lane by lane and saves only the stores. */
static void lookup_words(const uint8_t *source, ptrdiff_t step, const uint32_t *table,
                         uint32_t *target, ptrdiff_t count) {
    ptrdiff_t at = 0;
    for (; at + 4 <= count; at += 4) {
        const uint8_t *in = source + at * step;
        uint32x4_t words = vld1q_dup_u32(table + in[0]);
        words = vld1q_lane_u32(table + in[step], words, 1);
        words = vld1q_lane_u32(table + in[2 * step], words, 2);
        vst1q_u32(target + at, vld1q_lane_u32(table + in[3 * step], words, 3));
    }
    for (; at < count; at++) target[at] = table[source[at * step]];
}

static const Version NEON = {
    "neon", horizontal, vertical, grey, luma_sum, saturate, shift_hue, blend_row,
    box_row, convolve_row, warp_run, widen_row, narrow_row, lookup_words, NULL, NULL,
    shuffle_block,
};

const Version *vector_version(void) { return &NEON; }
#endif
