/* Pillow's colour steps. They have no branch, so that the compiler makes vector code of them for
 * the instructions of whichever version includes this file. */
#ifndef STOKER_COLOUR_H
#define STOKER_COLOUR_H

#include <math.h>
#include <string.h>

#include "kernels.h"

typedef struct {
    int32_t red, green, blue;
} Colour;

static inline Colour load_colour(const uint8_t *source, int at) {
    int32_t word;
    memcpy(&word, source + 4 * (size_t)at, 4);
    return (Colour){word & 255, word >> 8 & 255, word >> 16 & 255};
}

static inline void store_colour(uint8_t *target, int at, int32_t red, int32_t green, int32_t blue) {
    int32_t word = red | green << 8 | blue << 16;
    memcpy(target + 4 * (size_t)at, &word, 4);
}

static inline int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
static inline int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }

/* A conditional expression could become a branch. */
static inline int32_t pick(int32_t is_first, int32_t a, int32_t b) {
    return b ^ ((a ^ b) & -is_first);
}

/* ITU-R 601, with 16-bit weights. */
static inline int32_t luma(Colour c) {
    return (c.red * 19595 + c.green * 38470 + c.blue * 7471 + 32768) >> 16;
}

static void grey(const uint8_t *source, uint8_t *target, int count) {
    for (int at = 0; at < count; at++) {
        int32_t level = luma(load_colour(source, at));
        store_colour(target, at, level, level, level);
    }
}

static uint64_t luma_sum(const uint8_t *source, int count) {
    uint32_t sum = 0; /* a row has under 2^24 pixels */
    for (int at = 0; at < count; at++) sum += (uint32_t)luma(load_colour(source, at));
    return sum;
}

static inline int32_t clamped(int32_t value) { return most(0, least(255, value)); }
static inline int32_t to_byte(float value) { return clamped((int32_t)value); }

static inline int32_t blend(int32_t from, int32_t to, float factor) {
    return to_byte((float)from + factor * (float)(to - from));
}

static inline int32_t blend_fused(int32_t from, int32_t to, float factor) {
    return to_byte(fmaf(factor, (float)(to - from), (float)from));
}

/* Whether Pillow rounds between the product and the sum depends on what compiled it. */
static void saturate(const uint8_t *source, uint8_t *target, int count, float factor, int fused) {
    for (int at = 0; !fused && at < count; at++) {
        Colour c = load_colour(source, at);
        int32_t level = luma(c);
        store_colour(target, at, blend(level, c.red, factor), blend(level, c.green, factor),
                     blend(level, c.blue, factor));
    }
    for (int at = 0; fused && at < count; at++) {
        Colour c = load_colour(source, at);
        int32_t level = luma(c);
        store_colour(target, at, blend_fused(level, c.red, factor),
                     blend_fused(level, c.green, factor), blend_fused(level, c.blue, factor));
    }
}

/* The nearest integer to value * (1 - share / 255^2). Floats hold both sides of it exactly. */
static inline int32_t reduced(float value, float share) {
    float scaled = value * (65025.0f - share);
    int32_t guess = (int32_t)(scaled * (1.0f / 65025));
    return guess + (scaled - (float)guess * 65025.0f > 32512.0f);
}

/* To 8-bit HSV, round the circle, and back. A level that is a whole number in exact arithmetic
 * comes out one lower where Pillow's floats fall short of it, so each rounding here matters.
 * The tests try every colour. */
static void shift_hue(const uint8_t *source, uint8_t *target, int count, int shift) {
    for (int at = 0; at < count; at++) {
        Colour c = load_colour(source, at);
        int32_t top = most(c.red, most(c.green, c.blue));
        int32_t range = top - least(c.red, least(c.green, c.blue));
        int32_t is_red = c.red == top, is_green = c.green == top;
        int32_t centre = pick(is_red, 0, pick(is_green, 2, 4));
        int32_t lead =
            pick(is_red, c.green - c.blue, pick(is_green, c.blue - c.red, c.red - c.green));
        int32_t side = pick(lead < 0, -1, 1);
        float gap = (float)(lead - side * range) / (float)most(range, 1);
        float sixths = (float)(centre + side) + gap;
        double past = (double)sixths * (1.0 / 6) + 1;
        float turns = (float)(past - (int32_t)past);
        int32_t hue = ((int32_t)((double)turns * 255) + shift) & 255;
        float strength = (float)range / (float)most(top, 1);
        float saturation = (float)(int32_t)((double)strength * 255), value = (float)top;

        int32_t sector = (6 * hue * 257 + 257) >> 16; /* 6 * hue / 255. In 6, mid is low. */
        int32_t into = 6 * hue - 255 * sector;
        int32_t low = reduced(value, saturation * 255);
        int32_t mid = reduced(value, saturation * (float)pick(sector & 1, into, 255 - into));
        int32_t red = pick(sector < 2, pick(sector < 1, top, mid),
                           pick(sector < 4, low, pick(sector < 5, mid, top)));
        int32_t green = pick(sector < 3, pick(sector < 1, mid, top), pick(sector < 4, mid, low));
        int32_t blue = pick(sector < 3, pick(sector < 2, low, mid), pick(sector < 5, top, mid));
        store_colour(target, at, red, green, blue);
    }
}

#endif
