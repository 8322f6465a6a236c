/* The inner loops of small filters and blends, which treat all bytes alike. The compiler makes
 * vector code of them for whichever version includes this file. */
#include "colour.h"

/* Pillow's first weights are for the lowest row, and it sums each row by itself. */
ALWAYS_INLINE void convolve_by(int side, const uint8_t *corner, ptrdiff_t stride,
                               const float *restrict weights, float offset,
                               uint8_t *restrict target, int count) {
    for (int at = 0; at < count; at++) {
        float total = offset;
        for (int row = 0; row < side; row++) {
            const uint8_t *in = corner + (side - 1 - row) * stride + at;
            float sum = (float)(int32_t)in[0] * weights[row * side];
            for (int tap = 1; tap < side; tap++)
                sum += (float)(int32_t)in[4 * tap] * weights[row * side + tap];
            total += sum;
        }
        total = total > 0 ? total : 0;
        target[at] = (uint8_t)(int32_t)(total < 255 ? total : 255);
    }
}

static void convolve_row(int side, const uint8_t *corner, ptrdiff_t stride, const float *weights,
                         float offset, uint8_t *target, int count) {
    if (side == 3) convolve_by(3, corner, stride, weights, offset, target, count);
    else convolve_by(5, corner, stride, weights, offset, target, count);
}

static void blend_row(const uint8_t *source, uint8_t *target, int count, float factor, int fused) {
    for (int at = 0; !fused && at < count; at++)
        target[at] = (uint8_t)blend(target[at], source[at], factor);
    for (int at = 0; fused && at < count; at++)
        target[at] = (uint8_t)blend_fused(target[at], source[at], factor);
}
