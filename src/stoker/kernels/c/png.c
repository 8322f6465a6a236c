/* Undoing the row filters of a PNG that has one byte a pixel, such as a mask.
 *
 * Such a file is mostly long runs, which Pillow and libpng unfilter a byte at a time.
 */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static inline int paeth(int left, int up, int corner) {
    int to_left = abs(up - corner), to_up = abs(left - corner);
    int to_corner = abs(left + up - 2 * corner);
    return to_left <= to_up && to_left <= to_corner ? left : to_up <= to_corner ? up : corner;
}

enum { UNFILTERED, BY_LEFT, BY_UP, BY_MEAN, BY_PAETH };

#define RUN 8

/* Undoes BY_PAETH, or BY_LEFT without a row above. Where that row is flat, the two are the same. */
static inline void unfilter_runs(const uint8_t *source, const uint8_t *above, uint8_t *target,
                                 int width) {
    static const uint8_t zeros[RUN];
    uint8_t left = 0;
    for (int start = 0; start < width; start += RUN) {
        int is_whole = start && start + RUN <= width;
        if (is_whole && !memcmp(source + start, zeros, RUN) &&
            (!above || !memcmp(above + start, above + start - 1, RUN)))
            memset(target + start, left, RUN);
        else
            for (int x = start; x < start + RUN && x < width; x++) {
                int guess = above ? paeth(left, above[x], x ? above[x - 1] : 0) : left;
                target[x] = left = (uint8_t)(source[x] + guess);
            }
    }
}

static int unfilter(int filter, const uint8_t *restrict source, const uint8_t *restrict above,
                    uint8_t *restrict target, int width) {
    if (filter == UNFILTERED) memcpy(target, source, width);
    if (filter == BY_LEFT) unfilter_runs(source, NULL, target, width);
    if (filter == BY_PAETH) unfilter_runs(source, above, target, width);
    for (int x = 0; filter == BY_UP && x < width; x++) target[x] = source[x] + above[x];
    for (int x = 0, left = 0; filter == BY_MEAN && x < width; x++)
        left = target[x] = (uint8_t)(source[x] + (left + above[x]) / 2);
    return filter <= BY_PAETH;
}

int png_unfilter(const uint8_t *rows, Pixels target) {
    uint8_t *zeros = calloc(target.width, 1);
    int is_sound = zeros != NULL;
    for (int y = 0; is_sound && y < target.height; y++, rows += 1 + target.width) {
        uint8_t *row = target.data + y * target.stride;
        is_sound = unfilter(rows[0], rows + 1, y ? row - target.stride : zeros, row, target.width);
    }
    free(zeros);
    return is_sound;
}
