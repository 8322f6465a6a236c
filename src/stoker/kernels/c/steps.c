/* The kernels that make one image of another, from a list of numbers. Each checks its own. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define MAX_FACTOR 1e6

static uint8_t *row_at(Pixels image, int y) { return image.data + y * image.stride; }

static int is_like(Pixels a, Pixels b) { return a.width == b.width && a.height == b.height; }

static int nearest_row(Pixels image, int y) {
    return y < 0 ? 0 : y < image.height ? y : image.height - 1;
}

/* Repeats a row's first and last pixel `margin` times outwards. */
static void extend(uint8_t *row, int width, int margin) {
    for (ptrdiff_t at = 1; at <= margin; at++) {
        memcpy(row - 4 * at, row, 4);
        memcpy(row + 4 * (width - 1 + at), row + 4 * (width - 1), 4);
    }
}

static int grey(const Version *version, Pixels source, Pixels target, const double *numbers) {
    (void)numbers;
    for (int y = 0; y < source.height; y++)
        version->grey(row_at(source, y), row_at(target, y), source.width);
    return DONE;
}

/* Whether Pillow fuses, and the factor. */
static int saturate(const Version *version, Pixels source, Pixels target, const double *numbers) {
    if (fabs(numbers[1]) > MAX_FACTOR) return OUT_OF_RANGE;
    for (int y = 0; y < source.height; y++)
        version->saturate(row_at(source, y), row_at(target, y), source.width, (float)numbers[1],
                          numbers[0] != 0);
    return DONE;
}

/* Whether Pillow fuses, and how far to move the target's own pixels towards the source's. */
static int blend(const Version *version, Pixels source, Pixels target, const double *numbers) {
    if (fabs(numbers[1]) > MAX_FACTOR) return OUT_OF_RANGE;
    for (int y = 0; y < source.height; y++)
        version->blend(row_at(source, y), row_at(target, y), 4 * source.width, (float)numbers[1],
                       numbers[0] != 0);
    return DONE;
}

static int shift_hue(const Version *version, Pixels source, Pixels target, const double *numbers) {
    if (numbers[0] < 0 || numbers[0] > 255) return OUT_OF_RANGE;
    for (int y = 0; y < source.height; y++)
        version->shift_hue(row_at(source, y), row_at(target, y), source.width, (int)numbers[0]);
    return DONE;
}

static int mirror(const Version *version, Pixels source, Pixels target, const double *numbers) {
    (void)version, (void)numbers;
    for (int y = 0; y < source.height; y++) {
        const uint8_t *last = row_at(source, y) + 4 * (source.width - 1);
        uint8_t *out = row_at(target, y);
        for (ptrdiff_t x = 0; x < source.width; x++) memcpy(out + 4 * x, last - 4 * x, 4);
    }
    return DONE;
}

/* The target has a row of 256 counts, of four bytes each, for each channel. */
static int histogram(const Version *version, Pixels source, Pixels target, const double *numbers) {
    (void)version, (void)numbers;
    if (target.width != 256 || target.height != 3) return SIZES_DIFFER;
    uint32_t counts[3][256] = {0};
    for (int y = 0; y < source.height; y++) {
        const uint8_t *in = row_at(source, y);
        for (int x = 0; x < source.width; x++, in += 4)
            counts[0][in[0]]++, counts[1][in[1]]++, counts[2][in[2]]++;
    }
    for (int y = 0; y < 3; y++) memcpy(row_at(target, y), counts[y], sizeof counts[y]);
    return DONE;
}

/* The side, the divisor, the offset and 25 weights. Pixels near an edge stay as they are. */
static int convolve(const Version *version, Pixels source, Pixels target, const double *numbers) {
    int side = (int)numbers[0], margin = side / 2;
    if ((side != 3 && side != 5) || fabs(numbers[1]) < 1 / MAX_FACTOR) return OUT_OF_RANGE;
    float weights[25], offset = (float)numbers[2] + 0.5f;
    for (int at = 0; at < 25; at++) weights[at] = (float)numbers[3 + at] / (float)numbers[1];
    for (int y = 0; y < source.height; y++) {
        memcpy(row_at(target, y), row_at(source, y), 4 * (size_t)source.width);
        if (y >= margin && y < source.height - margin && source.width >= side)
            version->convolve(side, row_at(source, y - margin), source.stride, weights, offset,
                              row_at(target, y) + 4 * margin, 4 * (source.width - 2 * margin));
    }
    return DONE;
}

/* A box whose ends cover part of a pixel. */
typedef struct {
    int reach;
    uint32_t inner, outer;
} Box;

#define GAUSSIAN_PASSES 3
#define MAX_REACH (MAX_BLUR + 2)

/* The radius of a box that has a third of the variance (Gwosdek and others, 2011). */
static float box_radius(float deviation) {
    float variance = deviation * deviation / GAUSSIAN_PASSES;
    float whole = (float)floor(((float)sqrt(12.0 * variance + 1) - 1.0) / 2);
    float excess = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    return whole + excess / (6 * (variance - (whole + 1) * (whole + 1)));
}

static Box box_of(float amount, int is_gaussian) {
    float radius = is_gaussian ? box_radius(amount) : amount;
    uint32_t inner = (uint32_t)((float)(1 << 24) / (radius * 2 + 1));
    return (Box){(int)radius + 1, inner, ((1u << 24) - (2 * (uint32_t)radius + 1) * inner) / 2};
}

/* `lines` has room for two rows with their margins. */
static void blur_across(const Version *version, Pixels source, Pixels target, Box box, int passes,
                        uint8_t *lines) {
    const uint8_t *taps[2 * MAX_REACH + 1];
    int length = 4 * source.width;
    uint8_t *line[] = {lines + 4 * MAX_REACH, lines + length + 12 * MAX_REACH};
    for (int y = 0; y < source.height; y++) {
        memcpy(line[0], row_at(source, y), length);
        for (int pass = 0; pass < passes; pass++) {
            uint8_t *in = line[pass % 2];
            uint8_t *out = pass == passes - 1 ? row_at(target, y) : line[1 - pass % 2];
            extend(in, source.width, box.reach);
            for (int at = 0; at <= 2 * box.reach; at++) taps[at] = in + 4 * (at - box.reach);
            version->box(taps, 2 * box.reach + 1, box.inner, box.outer, out, length);
        }
    }
}

static void blur_down(const Version *version, Pixels source, Pixels target, Box box) {
    const uint8_t *taps[2 * MAX_REACH + 1];
    for (int y = 0; y < source.height; y++) {
        for (int at = 0; at <= 2 * box.reach; at++)
            taps[at] = row_at(source, nearest_row(source, y + at - box.reach));
        version->box(taps, 2 * box.reach + 1, box.inner, box.outer, row_at(target, y),
                     4 * source.width);
    }
}

/* Whether it is Gaussian, and the radius across and down. */
static int blur(const Version *version, Pixels source, Pixels target, const double *numbers) {
    if (fmin(numbers[1], numbers[2]) < 0 || fmax(numbers[1], numbers[2]) > MAX_BLUR)
        return OUT_OF_RANGE;
    int is_gaussian = numbers[0] != 0, passes = is_gaussian ? GAUSSIAN_PASSES : 1;
    size_t length = 4 * (size_t)source.width, size = length * source.height;
    Pixels spare = {malloc(size + 2 * length + 16 * MAX_REACH), length, source.width, source.height};
    if (!spare.data) return NO_MEMORY;
    Box across = box_of((float)numbers[1], is_gaussian), down = box_of((float)numbers[2], is_gaussian);
    blur_across(version, source, spare, across, passes, spare.data + size);
    for (int pass = 0; pass < passes; pass++)
        blur_down(version, pass % 2 ? target : spare, pass % 2 ? spare : target, down);
    free(spare.data);
    return DONE;
}

#define WARP_MARGIN 2

/* The filter, the fill as a word, the whole input's width and height, the source's left and top in
 * that, the target's in the whole output, and the eight numbers that map output to input. */
static int warp(const Version *version, Pixels source, Pixels target, const double *numbers) {
    int n[8];
    for (int at = 0; at < 8; at++)
        if ((n[at] = (int)numbers[at]) < 0) return OUT_OF_RANGE;
    size_t stride = 4 * ((size_t)source.width + 2 * WARP_MARGIN);
    size_t size = stride * (source.height + 2 * WARP_MARGIN);
    if (n[0] == LANCZOS || n[0] > BICUBIC || size / 4 > INT32_MAX) return OUT_OF_RANGE;
    uint8_t *room = malloc(size);
    if (!room) return NO_MEMORY;
    Pixels padded = {room + WARP_MARGIN * (stride + 4), stride, source.width, source.height};
    for (int y = -WARP_MARGIN; y < source.height + WARP_MARGIN; y++) {
        memcpy(row_at(padded, y), row_at(source, nearest_row(source, y)), 4 * (size_t)source.width);
        extend(row_at(padded, y), source.width, WARP_MARGIN);
    }
    Warp made = {padded, n[0], n[1], n[2], n[3], n[4], n[5], {0}};
    memcpy(made.matrix, numbers + 8, sizeof made.matrix);
    for (int y = 0; y < target.height; y++)
        for (int x = 0; x < target.width; x += WARP_RUN)
            version->warp(&made, n[6] + x, n[7] + y, row_at(target, y) + 4 * x,
                          target.width - x < WARP_RUN ? target.width - x : WARP_RUN);
    free(room);
    return DONE;
}

static const struct {
    const char *name;
    int (*kernel)(const Version *, Pixels, Pixels, const double *);
    int count, keeps_size;
} STEPS[] = {
    {"grey", grey, 0, 1},           {"saturate", saturate, 2, 1},  {"blend", blend, 2, 1},
    {"shift_hue", shift_hue, 1, 1}, {"mirror", mirror, 0, 1},      {"histogram", histogram, 0, 0},
    {"blur", blur, 3, 1},           {"convolve", convolve, 28, 1}, {"warp", warp, 16, 0},
};

int apply_step(const char *name, const Version *version, Pixels source, Pixels target,
               const double *numbers, int count) {
    for (int at = 0; at < count; at++)
        if (!(fabs(numbers[at]) <= MAX_NUMBER)) return OUT_OF_RANGE;
    for (size_t at = 0; at < sizeof STEPS / sizeof *STEPS; at++) {
        if (strcmp(name, STEPS[at].name) || count != STEPS[at].count) continue;
        if (STEPS[at].keeps_size && !is_like(source, target)) return SIZES_DIFFER;
        return STEPS[at].kernel(version, source, target, numbers);
    }
    return NO_SUCH_STEP;
}
