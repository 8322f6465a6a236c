/* Between the kernels' four bytes a pixel and the cache's one or three. */
#include <string.h>

#include "kernels.h"

/* Three bytes are moved as four, except in the last pixel. */

void widen_row(const uint8_t *source, uint8_t *target, int count) {
    ptrdiff_t last = count - 1;
    for (ptrdiff_t at = 0; at < last; at++) memcpy(target + 4 * at, source + 3 * at, 4);
    memcpy(target + 4 * last, source + 3 * last, 3);
}

void narrow_row(const uint8_t *source, uint8_t *target, int count) {
    ptrdiff_t last = count - 1;
    for (ptrdiff_t at = 0; at < last; at++) memcpy(target + 3 * at, source + 4 * at, 4);
    memcpy(target + 3 * last, source + 4 * last, 3);
}

void repack_row(const Version *version, const uint8_t *source, int before, uint8_t *target,
                int after, int count) {
    if (before == 3) version->widen(source, target, count);
    if (after == 3) version->narrow(source, target, count);
    for (ptrdiff_t at = 0; after == 1 && at < count; at++) target[at] = source[4 * at];
    for (ptrdiff_t at = 0; before == 1 && at < count; at++) {
        uint32_t word = source[at] * 0x010101u;
        memcpy(target + 4 * at, &word, 4);
    }
}
