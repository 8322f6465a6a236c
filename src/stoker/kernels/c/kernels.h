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

#ifdef _MSC_VER
#define ALWAYS_INLINE static __forceinline
#define restrict __restrict
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))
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

#define WARP_RUN 128
#define BLOCK 16

/* A map from the output to an input of `width` by `height`, of which `padded` is a part. */
typedef struct {
    Pixels padded; /* with its edges repeated twice all round */
    int filter, fill, width, height, left, top;
    double matrix[8];
} Warp;

/* One version of the inner loops. A source and its target never overlap. */
typedef struct {
    const char *name;
    void (*horizontal)(Pixels source, Pixels target, const Weights *weights);
    void (*vertical)(Pixels source, Pixels target, const Weights *weights);
    void (*grey)(const uint8_t *source, uint8_t *target, int count);
    uint64_t (*luma_sum)(const uint8_t *source, int count);
    void (*saturate)(const uint8_t *source, uint8_t *target, int count, float factor, int fused);
    void (*shift_hue)(const uint8_t *source, uint8_t *target, int count, int shift);
    void (*blend)(const uint8_t *source, uint8_t *target, int count, float factor, int fused);
    void (*box)(const uint8_t *const *rows, int taps, uint32_t inner, uint32_t outer,
                uint8_t *target, int count);
    void (*convolve)(int side, const uint8_t *corner, ptrdiff_t stride, const float *weights,
                     float offset, uint8_t *target, int count);
    void (*warp)(const Warp *warp, int x, int y, uint8_t *target, int count);
    /* From three bytes a pixel to four, and back. */
    void (*widen)(const uint8_t *source, uint8_t *target, int count);
    void (*narrow)(const uint8_t *source, uint8_t *target, int count);
    /* Into adjacent items of four bytes. */
    void (*lookup)(const uint8_t *source, ptrdiff_t step, const uint32_t *table, uint32_t *target,
                   ptrdiff_t count);
    /* The same past the caches, for a target too big for them, and what must follow it. Or NULL. */
    void (*lookup_far)(const uint8_t *source, ptrdiff_t step, const uint32_t *table,
                       uint32_t *target, ptrdiff_t count);
    void (*fence)(void);
    /* Writes the 3 * BLOCK bytes in that order, in three parts whose starts are `gap` apart. */
    void (*shuffle)(const uint8_t *source, const uint8_t *order, uint8_t *target, ptrdiff_t gap);
} Version;

extern const Version PORTABLE;
/* Weighs the ends of an odd number of rows by `outer` and the rest by `inner`, out of 2^24. */
void box_row(const uint8_t *const *rows, int taps, uint32_t inner, uint32_t outer, uint8_t *target,
             int count);
/* The one for this processor's vector instructions, or NULL. */
const Version *vector_version(void);

/* Pillow's numbers. */
enum { NEAREST = 0, LANCZOS = 1, BILINEAR = 2, BICUBIC = 3 };

/* Of `before` pixels, those from `low` to `high` become `after`. The buffers begin further in. */
typedef struct {
    int before, after, source_start, target_start;
    float low, high;
} Axis;

enum { DONE, NO_MEMORY, SOURCE_TOO_SMALL, SIZES_DIFFER, OUT_OF_RANGE, NO_SUCH_STEP };

#define MAX_NUMBERS 28
#define MAX_NUMBER 1e9
#define MAX_BLUR 12 /* beyond that radius, Pillow's running sums are quicker */

/* Runs the kernel of that name in steps.c. */
int apply_step(const char *name, const Version *version, Pixels source, Pixels target,
               const double *numbers, int count);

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

/* Copies one image whose three channels lie side by side, to such an image or to planes. */
int rearrange(const Version *version, Planes source, Planes target);
void shuffle_block(const uint8_t *source, const uint8_t *order, uint8_t *target, ptrdiff_t gap);

/* One row, between four bytes a pixel and one or three. */
void repack_row(const Version *version, const uint8_t *source, int before, uint8_t *target,
                int after, int count);
void widen_row(const uint8_t *source, uint8_t *target, int count);
void narrow_row(const uint8_t *source, uint8_t *target, int count);

/* Fills a target that has one byte a pixel. Each of the rows begins with the number of its filter.
 * Returns 0 if there is no such filter. */
int png_unfilter(const uint8_t *rows, Pixels target);

#endif
