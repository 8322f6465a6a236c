/* Any part of an image as Pillow would resize it: in two passes, with a rounding after each.
 *
 * The weights are doubles before they become integers, so the order of operations matters. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define PI 3.14159265358979323846

static double sinc(double x) { return x == 0 ? 1 : sin(x * PI) / (x * PI); }

static double response(int filter, double offset) {
    double d = fabs(offset);
    if (filter == BILINEAR) return d < 1 ? 1 - d : 0;
    if (filter == LANCZOS) return offset >= -3 && offset < 3 ? sinc(offset) * sinc(offset / 3) : 0;
    /* Keys' cubic, with a = -1/2. */
    return d < 1 ? (1.5 * d - 2.5) * d * d + 1 : d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0;
}

typedef struct {
    int before;
    double low, scale, stretch, reach;
} Geometry;

static int stays(Axis axis) {
    return axis.before == axis.after && axis.low == 0 && axis.high == (float)axis.after;
}

static Geometry geometry(int filter, Axis axis) {
    double scale = (double)(axis.high - axis.low) / axis.after, stretch = scale > 1 ? scale : 1;
    double reach = filter == BILINEAR ? 1 : filter == BICUBIC ? 2 : 3;
    return (Geometry){axis.before, axis.low, scale, stretch, reach * stretch};
}

typedef struct {
    double centre;
    int first, end;
} Span;

static Span span(Geometry g, int output) {
    double centre = g.low + (output + 0.5) * g.scale;
    int first = (int)(centre - g.reach + 0.5), end = (int)(centre + g.reach + 0.5);
    return (Span){centre, first > 0 ? first : 0, end < g.before ? end : g.before};
}

/* The place of an output is a running sum, whose rounding errors decide some pixels. */
static double nearest_place(double scale, int output) {
    double place = scale * 0.5;
    while (output-- > 0) place += scale;
    return place;
}

void resize_window(int filter, Axis axis, int count, int *first, int *end) {
    Geometry g = geometry(filter, axis);
    int start = axis.target_start, stop = start + count;
    if (stays(axis)) {
        *first = start, *end = stop;
    } else if (filter == NEAREST) {
        *first = (int)nearest_place(g.scale, start);
        *end = (int)nearest_place(g.scale, stop - 1) + 1;
    } else {
        *first = span(g, start).first, *end = span(g, stop - 1).end;
    }
}

/* For `count` outputs, from a source of `extent` inputs. The caller frees `starts`. */
static int make_weights(Weights *made, int filter, Axis axis, int count, int extent) {
    Geometry g = geometry(filter, axis);
    int taps = 0;
    for (int at = 0; at < count; at++) {
        Span s = span(g, axis.target_start + at);
        taps = s.end - s.first > taps ? s.end - s.first : taps;
    }
    taps += taps % 2 && taps < extent;
    size_t size = (size_t)count * taps;
    double *exact = malloc(taps * sizeof *exact), inverse = 1 / g.stretch;
    int *starts = exact ? calloc(count + 2 * size, sizeof(int32_t)) : NULL;
    if (starts) {
        int16_t *parts = (int16_t *)(starts + count + size);
        *made = (Weights){taps, starts, starts + count, parts, parts + size};
    }
    for (int at = 0; starts && at < count; at++) {
        Span s = span(g, axis.target_start + at);
        int first = s.first - axis.source_start, used = s.end - s.first;
        double sum = 0;
        for (int tap = 0; tap < used; tap++)
            sum += exact[tap] = response(filter, (s.first + tap - s.centre + 0.5) * inverse);
        starts[at] = first + taps > extent ? extent - taps : first;
        size_t place = (size_t)at * taps + (first - starts[at]);
        for (int tap = 0; tap < used; tap++, place++) {
            double share = (sum == 0 ? exact[tap] : exact[tap] / sum) * (1 << WEIGHT_BITS);
            int32_t weight = made->whole[place] = (int32_t)(share + copysign(0.5, share));
            made->high[place] = (int16_t)(weight >> LOW_BITS);
            made->low[place] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
        }
    }
    free(exact);
    return starts ? DONE : NO_MEMORY;
}

static int pass(const Version *version, int is_vertical, Pixels source, Pixels target, int filter,
                Axis axis) {
    Weights weights;
    int count = is_vertical ? target.height : target.width;
    if (make_weights(&weights, filter, axis, count, is_vertical ? source.height : source.width))
        return NO_MEMORY;
    (is_vertical ? version->vertical : version->horizontal)(source, target, &weights);
    free(weights.starts);
    return DONE;
}

static int nearest(Pixels source, Pixels target, Axis x, Axis y) {
    double across = (double)x.before / x.after, down = (double)y.before / y.after;
    int *offsets = malloc(target.width * sizeof *offsets);
    if (!offsets) return NO_MEMORY;
    double place = nearest_place(across, x.target_start);
    for (int at = 0; at < target.width; at++, place += across)
        offsets[at] = 4 * ((int)place - x.source_start);
    place = nearest_place(down, y.target_start);
    for (int row = 0; row < target.height; row++, place += down) {
        const uint8_t *in = source.data + ((int)place - y.source_start) * source.stride;
        uint8_t *out = target.data + row * target.stride;
        for (int at = 0; at < target.width; at++) memcpy(out + 4 * at, in + offsets[at], 4);
    }
    free(offsets);
    return DONE;
}

/* Narrows one side of a source to what is needed. False if it does not hold that. */
static int narrow(int filter, Axis *axis, int count, uint8_t **data, int *extent, ptrdiff_t step) {
    int first, end;
    resize_window(filter, *axis, count, &first, &end);
    if (first < axis->source_start || end > axis->source_start + *extent) return 0;
    *data += (first - axis->source_start) * step;
    *extent = end - first, axis->source_start = first;
    return 1;
}

int resize(const Version *version, Pixels source, Pixels target, int filter, Axis x, Axis y,
           int vertical_first) {
    if (!narrow(filter, &x, target.width, &source.data, &source.width, 4) ||
        !narrow(filter, &y, target.height, &source.data, &source.height, source.stride))
        return SOURCE_TOO_SMALL;
    if (filter == NEAREST || (stays(x) && stays(y))) return nearest(source, target, x, y);
    if (stays(x)) return pass(version, 1, source, target, filter, y);
    if (stays(y)) return pass(version, 0, source, target, filter, x);

    int width = vertical_first ? source.width : target.width;
    int height = vertical_first ? target.height : source.height;
    Pixels between = {malloc((size_t)4 * width * height), 4 * width, width, height};
    if (!between.data) return NO_MEMORY;
    int outcome = pass(version, vertical_first, source, between, filter, vertical_first ? y : x);
    if (outcome == DONE)
        outcome = pass(version, !vertical_first, between, target, filter, vertical_first ? x : y);
    free(between.data);
    return outcome;
}
