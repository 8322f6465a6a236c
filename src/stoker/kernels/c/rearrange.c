/* Copying an image of three bytes a pixel while mirroring it, or swapping or parting its channels. */
#include "kernels.h"

void shuffle_block(const uint8_t *source, const uint8_t *order, uint8_t *target, ptrdiff_t gap) {
    for (int part = 0; part < 3; part++)
        for (int at = 0; at < BLOCK; at++) target[part * gap + at] = source[order[part * BLOCK + at]];
}

int rearrange(const Version *version, Planes source, Planes target) {
    const ptrdiff_t width = source.shape[3], step = source.strides[3], next = source.strides[1];
    const int is_planar = target.strides[3] == 1;
    if (source.shape[0] != 1 || source.shape[1] != 3 || width < BLOCK) return SIZES_DIFFER;
    if ((step != 3 && step != -3) || (next != 1 && next != -1)) return NO_SUCH_STEP;
    if (!is_planar && (target.strides[3] != 3 || target.strides[1] != 1)) return NO_SUCH_STEP;
    /* The offset of a block's lowest byte, from the first channel of its first pixel. */
    const ptrdiff_t lowest = (step < 0 ? (BLOCK - 1) * step : 0) + (next < 0 ? 2 * next : 0);
    uint8_t order[3 * BLOCK];
    for (int x = 0; x < BLOCK; x++)
        for (int channel = 0; channel < 3; channel++)
            order[is_planar ? BLOCK * channel + x : 3 * x + channel] =
                (uint8_t)(x * step + channel * next - lowest);
    for (ptrdiff_t y = 0; y < source.shape[2]; y++)
        for (ptrdiff_t end = BLOCK; end < width + BLOCK; end += BLOCK) {
            ptrdiff_t x = (end < width ? end : width) - BLOCK; /* the last two blocks may overlap */
            version->shuffle(source.data + y * source.strides[2] + x * step + lowest, order,
                             target.data + y * target.strides[2] + x * target.strides[3],
                             is_planar ? target.strides[1] : BLOCK);
        }
    return DONE;
}
