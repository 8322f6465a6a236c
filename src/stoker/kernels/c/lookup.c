/* Bytes through a table for each channel, from any layout to any other. */
#include <string.h>

#include "kernels.h"

static inline void lookup_items(const uint8_t *source, ptrdiff_t step, const uint8_t *table,
                                uint8_t *target, ptrdiff_t target_step, ptrdiff_t count, int size) {
    for (ptrdiff_t at = 0; at < count; at++)
        memcpy(target + at * target_step, table + size * source[at * step], size);
}

static void lookup_row(const Version *version, const uint8_t *source, ptrdiff_t step,
                       const uint8_t *table, uint8_t *target, ptrdiff_t target_step,
                       ptrdiff_t count, int size) {
    if (size == 4 && target_step == 4 && ((uintptr_t)target | (uintptr_t)table) % 4 == 0)
        version->lookup(source, step, (const uint32_t *)table, (uint32_t *)target, count);
    else if (size == 1) lookup_items(source, step, table, target, target_step, count, 1);
    else if (size == 2) lookup_items(source, step, table, target, target_step, count, 2);
    else if (size == 4) lookup_items(source, step, table, target, target_step, count, 4);
    else lookup_items(source, step, table, target, target_step, count, 8);
}

static uint8_t *row_of(Planes planes, ptrdiff_t image, ptrdiff_t channel, ptrdiff_t row) {
    return planes.data + image * planes.strides[0] + channel * planes.strides[1] +
           row * planes.strides[2];
}

/* Three channels that lie side by side in the target, a pixel at a time. */
ALWAYS_INLINE void remap(Planes source, const uint8_t *table, int size, Planes target) {
    const ptrdiff_t step = source.strides[3], target_step = target.strides[3];
    const ptrdiff_t next = source.strides[1];
    for (ptrdiff_t image = 0; image < source.shape[0]; image++)
        for (ptrdiff_t row = 0; row < source.shape[2]; row++) {
            const uint8_t *in = row_of(source, image, 0, row);
            uint8_t *out = row_of(target, image, 0, row);
            for (ptrdiff_t at = 0; at < source.shape[3]; at++) {
                const uint8_t *pixel = in + at * step;
                const int items[] = {pixel[0], 256 + pixel[next], 512 + pixel[2 * next]};
                for (int part = 0; part < 3; part++)
                    memcpy(out + at * target_step + part * size, table + items[part] * size, size);
            }
        }
}

#define SHORT_ROW 128
#define FAR_BYTES (512 << 10)

void lookup(const Version *version, Planes source, const uint8_t *table, int size, Planes target) {
    if ((size == 1 || size == 4) && source.shape[1] == 3 && target.strides[1] == size) {
        if (size == 1) remap(source, table, 1, target);
        else remap(source, table, 4, target);
        return;
    }
    ptrdiff_t rows = source.shape[2], count = source.shape[3];
    ptrdiff_t step = source.strides[3], target_step = target.strides[3];
    int is_unbroken = source.strides[2] == count * step && target.strides[2] == count * target_step;
    if (is_unbroken && count < SHORT_ROW) count *= rows, rows = 1;
    Version chosen = *version;
    int is_far = chosen.lookup_far && source.shape[1] * rows * count * size >= FAR_BYTES;
    if (is_far) chosen.lookup = chosen.lookup_far;
    for (ptrdiff_t image = 0; image < source.shape[0]; image++)
        for (ptrdiff_t row = 0; row < rows; row++)
            for (ptrdiff_t channel = 0; channel < source.shape[1]; channel++)
                lookup_row(&chosen, row_of(source, image, channel, row), step,
                           table + channel * 256 * size, row_of(target, image, channel, row),
                           target_step, count, size);
    if (is_far) chosen.fence();
}
