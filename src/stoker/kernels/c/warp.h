/* The inner loop of a warp. Each stage is a plain loop over a run of pixels, so that the compiler
 * makes vector code of it. The order of the operations on doubles decides some pixels. */
#include "colour.h"

#define OUTSIDE -2

typedef double Levels[3][WARP_RUN];

/* Where each pixel of a run comes from: the pixel at or before that place, and how far past it. */
typedef struct {
    int32_t is_inside[WARP_RUN], offsets[WARP_RUN];
    double across[WARP_RUN], down[WARP_RUN];
} Places;

/* Splits places along one axis into the pixel's index, or OUTSIDE, and the rest. */
static inline void split(double *places, int32_t *indices, double length, double half, int count) {
    for (int at = 0; at < count; at++) {
        double place = places[at];
        places[at] = (place >= 0) & (place < length) ? place - half : OUTSIDE;
    }
    for (int at = 0; at < count; at++) {
        double moved = places[at], whole = (double)(int32_t)moved;
        whole -= whole > moved ? 1.0 : 0.0;
        indices[at] = (int32_t)whole, places[at] = moved - whole;
    }
}

static inline void locate(const Warp *given, int x, int y, int count, Places *places) {
    const Warp w = *given;
    const double *m = w.matrix, v = y + 0.5, half = w.filter == NEAREST ? 0 : 0.5;
    double *xs = places->across, *ys = places->down;
    for (int at = 0; at < count; at++) {
        double u = (x + at) + 0.5;
        xs[at] = m[0] * u + m[1] * v + m[2], ys[at] = m[3] * u + m[4] * v + m[5];
    }
    for (int at = 0; (m[6] != 0 || m[7] != 0) && at < count; at++) {
        double depth = m[6] * ((x + at) + 0.5) + m[7] * v + 1;
        xs[at] /= depth, ys[at] /= depth;
    }
    int32_t columns[WARP_RUN], rows[WARP_RUN], stride = (int32_t)(w.padded.stride / 4);
    split(xs, columns, w.width, half, count);
    split(ys, rows, w.height, half, count);
    for (int at = 0; at < count; at++) {
        places->is_inside[at] = least(columns[at], rows[at]) != OUTSIDE;
        places->offsets[at] = most(-1, least(w.padded.height - 1, rows[at] - w.top)) * stride +
                              most(-1, least(w.padded.width - 1, columns[at] - w.left));
    }
}

static inline int are_zero(const double *values, int count) {
    uint64_t all = 0, bits;
    for (int at = 0; at < count; at++) memcpy(&bits, values + at, 8), all |= bits;
    return !all;
}

/* With two taps a line from a to b, and with four a cubic from b to c. It is exact for t = 0. */
#define BETWEEN(taps, a, b, c, d, t) \
    ((taps) == 2 ? a + (b - a) * t   \
                 : b + t * ((c - a) + t * ((2 * (a - b) + c - d) + t * (b - a - c + d))))

/* Interpolates between pixels that are `step` apart. */
ALWAYS_INLINE void sample(int taps, const int32_t *source, const int32_t *offsets, ptrdiff_t step,
                          const double *shares, int count, Levels levels) {
    int32_t words[4][WARP_RUN];
    for (int at = 0; at < count; at++)
        for (int tap = 0; tap < taps; tap++)
            words[tap][at] = source[offsets[at] + (tap + 1 - taps / 2) * step];
    for (int channel = 0; channel < 3; channel++)
        for (int at = 0, shift = 8 * channel; at < count; at++) {
            int32_t a = words[0][at] >> shift & 255, b = words[1][at] >> shift & 255;
            int32_t c = words[taps - 2][at] >> shift & 255, d = words[taps - 1][at] >> shift & 255;
            levels[channel][at] = BETWEEN(taps, a, b, c, d, shares[at]);
        }
}

/* A shear or a shift along one axis has nothing to interpolate along the other. */
ALWAYS_INLINE void interpolate(int taps, Pixels padded, const Places *places, int first, int count,
                               uint8_t *target) {
    const int32_t *source = (const int32_t *)padded.data, *offsets = places->offsets + first;
    const double *across = places->across + first, *down = places->down + first;
    const ptrdiff_t stride = padded.stride / 4;
    Levels rows[4];
    if (are_zero(down, count)) {
        sample(taps, source, offsets, 1, across, count, rows[0]);
    } else if (are_zero(across, count)) {
        sample(taps, source, offsets, stride, down, count, rows[0]);
    } else {
        for (int tap = 0; tap < taps; tap++)
            sample(taps, source + (tap + 1 - taps / 2) * stride, offsets, 1, across, count,
                   rows[tap]);
        for (int channel = 0; channel < 3; channel++)
            for (int at = 0; at < count; at++) {
                double a = rows[0][channel][at], b = rows[1][channel][at];
                double c = rows[taps - 2][channel][at], d = rows[taps - 1][channel][at];
                rows[0][channel][at] = BETWEEN(taps, a, b, c, d, down[at]);
            }
    }
    for (int at = 0; at < count; at++)
        store_colour(target, at, clamped((int32_t)rows[0][0][at]), clamped((int32_t)rows[0][1][at]),
                     clamped((int32_t)rows[0][2][at]));
}

static void warp_run(const Warp *warp, int x, int y, uint8_t *target, int count) {
    enum { GROUP = 8 }; /* loops over whole groups have no slow tail */
    Places places;
    int32_t words[WARP_RUN] = {0}, fill = warp->fill;
    int first = 0, end = (count + GROUP - 1) & -GROUP;
    locate(warp, x, y, end, &places);
    while (first < end && !places.is_inside[first]) first++;
    while (end > first && !places.is_inside[end - 1]) end--;
    first &= -GROUP, end = (end + GROUP - 1) & -GROUP;
    uint8_t *inside = (uint8_t *)(words + first);
    if (warp->filter == BICUBIC) interpolate(4, warp->padded, &places, first, end - first, inside);
    if (warp->filter == BILINEAR) interpolate(2, warp->padded, &places, first, end - first, inside);
    for (int at = first; warp->filter == NEAREST && at < end; at++)
        words[at] = ((const int32_t *)warp->padded.data)[places.offsets[at]];
    for (int at = 0; at < count; at++) words[at] = pick(places.is_inside[at], words[at], fill);
    memcpy(target, words, 4 * (size_t)count);
}
