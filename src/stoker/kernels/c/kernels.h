/* What the kernels share. Only module.c knows of Python, and it has checked every shape. */
#ifndef STOKER_KERNELS_H
#define STOKER_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) || defined(_M_X64)
#define HAS_AVX2 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define HAS_NEON 1
#endif

#define WEIGHT_BITS 22
#define LOW_BITS 11
#define HALF (1 << (WEIGHT_BITS - 1))

/* Four bytes a pixel: red, green, blue and one that means nothing. */
typedef struct {
    uint8_t *data;
    ptrdiff_t stride;
    int width, height;
} Pixels;

/* Each output is the weighted sum of `taps` inputs in a row, all of them inside the source. */
typedef struct {
    int taps;
    int *starts;
    int32_t *whole;
    int16_t *high, *low; /* whole = high * 2^LOW_BITS + low, for 16-bit multipliers */
} Weights;

/* One version of the inner loops. A source and its target never overlap. */
typedef struct {
    const char *name;
    void (*horizontal)(Pixels source, Pixels target, const Weights *weights);
    void (*vertical)(Pixels source, Pixels target, const Weights *weights);
    void (*grey)(const uint8_t *source, uint8_t *target, int count);
    uint64_t (*luma_sum)(const uint8_t *source, int count);
    void (*saturate)(const uint8_t *source, uint8_t *target, int count, float factor, int fused);
    void (*shift_hue)(const uint8_t *source, uint8_t *target, int count, int shift);
    /* Into adjacent items of four bytes. */
    void (*lookup)(const uint8_t *source, ptrdiff_t step, const uint32_t *table, uint32_t *target,
                   ptrdiff_t count);
    /* The same past the caches, for a target too big for them, and what must follow it. Or NULL. */
    void (*lookup_far)(const uint8_t *source, ptrdiff_t step, const uint32_t *table,
                       uint32_t *target, ptrdiff_t count);
    void (*fence)(void);
} Version;

extern const Version PORTABLE;
/* The one for this processor's vector instructions, or NULL. */
const Version *vector_version(void);

/* Pillow's numbers. */
enum { NEAREST = 0, LANCZOS = 1, BILINEAR = 2, BICUBIC = 3 };

/* Of `before` pixels, those from `low` to `high` become `after`. The buffers begin further in. */
typedef struct {
    int before, after, source_start, target_start;
    float low, high;
} Axis;

enum { DONE, NO_MEMORY, SOURCE_TOO_SMALL };

/* The inputs that the target's first `count` outputs depend on. */
void resize_window(int filter, Axis axis, int count, int *first, int *end);
int resize(const Version *version, Pixels source, Pixels target, int filter, Axis x, Axis y,
           int vertical_first);

/* Images, channels, rows and columns. Strides are in bytes. */
typedef struct {
    uint8_t *data;
    ptrdiff_t shape[4], strides[4];
} Planes;

/* `table` has 256 items of `size` bytes for each channel. */
void lookup(const Version *version, Planes source, const uint8_t *table, int size, Planes target);

/* One row, between four bytes a pixel and one or three. */
void widen(const uint8_t *source, int channels, uint8_t *target, int count);
void narrow_row(const uint8_t *source, uint8_t *target, int channels, int count);

#endif
