/* The library is reached by address and no header of it is needed, so the two structures below
 * describe as much of its binary interface as is used. */
#include "jpeg.h"

#include <limits.h>
#include <setjmp.h>
#include <string.h>

struct Errors {
    void (*fail)(Decoder *);
    void (*report)(Decoder *, int level);
    char rest[512];
};

struct Decoder {
    Errors *errors;
    void *memory, *progress, *escape;
    int is_decoder, state;
    void *source;
    unsigned width, height;
    int components, stored_colours, wanted_colours;
};

enum { RGBX = 7 };
enum { SOF0 = 0xC0, SOF1, DHT = 0xC4, RST0 = 0xD0, SOI = 0xD8, EOI, SOS, DQT, DRI = 0xDD };
enum { APP0 = 0xE0, COM = 0xFE };

/* Chroma is interpolated between neighbours, so a cut edge spoils the pixels next to it. */
#define MARGIN 2
/* The library interpolates only where there are a few chroma samples in a row. */
#define NARROWEST 16

/* Grey, or luma at up to twice the chroma's resolution each way, in 8 bits. */
static int is_usual_frame(const uint8_t *frame, size_t length) {
    if (length < 9 || frame[0] != 8) return 0;
    if (frame[5] != 1 && (frame[5] != 3 || length < 15 || frame[10] != 0x11 || frame[13] != 0x11))
        return 0;
    return frame[7] == 0x11 || frame[7] == 0x21 || frame[7] == 0x12 || frame[7] == 0x22;
}

/* Past a scan's start, only a marker or the file's end can make the library fail. */
static int is_whole_scan(const uint8_t *at, const uint8_t *end) {
    while ((at = memchr(at, 0xFF, end - at)) && end - at > 1) {
        if (at[1] == EOI) return 1;
        if (at[1] != 0 && (at[1] & 0xF8) != RST0) return 0;
        at += 2;
    }
    return 0;
}

/* One sequential Huffman scan of all components, with nothing unusual before it. */
static int has_usual_markers(const uint8_t *file, size_t length) {
    int components = 0;
    if (length < 2 || file[0] != 0xFF || file[1] != SOI) return 0;
    for (size_t at = 2; length - at >= 4 && file[at] == 0xFF;) {
        int marker = file[at + 1];
        size_t size = (size_t)file[at + 2] << 8 | file[at + 3];
        const uint8_t *body = file + at + 4;
        if (size < 2 || size > length - at - 2) return 0;
        at += 2 + size;
        if (marker == SOS)
            return size > 2 && components && body[0] == components &&
                   is_whole_scan(file + at, file + length);
        if (marker == SOF0 || marker == SOF1) {
            if (components || !is_usual_frame(body, size - 2)) return 0;
            components = body[5];
        } else if (marker != DHT && marker != DQT && marker != DRI && marker != COM &&
                   (marker & 0xF0) != APP0) {
            return 0;
        }
    }
    return 0;
}

static void give_up(Decoder *decoder) { longjmp(*(jmp_buf *)decoder->escape, 1); }

static void give_up_on_warning(Decoder *decoder, int level) {
    if (level < 0) give_up(decoder);
}

typedef struct {
    int left, top, width;
    Pixels target;
} Region;

typedef int (*Work)(const Library *, Decoder *, const Region *);

/* What `work` makes of a decoder that has been started, or -1. */
static int with_decoder(const Library *library, const uint8_t *file, size_t length, Work work,
                        const Region *region) {
    union {
        Decoder decoder;
        char bytes[DECODER_BYTES];
    } room;
    Errors errors;
    jmp_buf escape;
    volatile int result = -1;
    if (length > INT_MAX) return -1;
    memset(&room, 0, sizeof room);
    room.decoder.errors = library->std_error(&errors);
    room.decoder.escape = &escape;
    errors.fail = give_up, errors.report = give_up_on_warning;
    if (!setjmp(escape)) {
        library->create(&room.decoder, library->version, library->size);
        library->from_memory(&room.decoder, file, (unsigned long)length);
        library->read_header(&room.decoder, 1);
        room.decoder.wanted_colours = RGBX;
        if (library->start(&room.decoder)) result = work(library, &room.decoder, region);
    }
    library->destroy(&room.decoder);
    return result;
}

static int has_size(const Library *library, Decoder *decoder, const Region *whole) {
    (void)library;
    return (int)decoder->width == whole->width && (int)decoder->height == whole->target.height;
}

int jpeg_is_sound(const Library *library, const uint8_t *file, size_t length, int width,
                  int height) {
    Region whole = {.width = width, .target.height = height};
    return has_usual_markers(file, length) &&
           with_decoder(library, file, length, has_size, &whole) == 1;
}

#define ROWS_AT_ONCE 16

static int read_region(const Library *library, Decoder *decoder, const Region *region) {
    Pixels target = region->target;
    int whole = (int)decoder->width, left = region->left, right = left + region->width;
    if (right > whole || region->top + target.height > (int)decoder->height) return -1;
    int margin = region->width < NARROWEST ? NARROWEST : MARGIN;
    left = left > margin ? left - margin : 0;
    right = right + margin < whole ? right + margin : whole;
    unsigned first = left, width = right - left;
    library->crop(decoder, &first, &width);
    if (width > (unsigned)target.width) return -1;
    if (region->top && library->skip(decoder, region->top) != (unsigned)region->top) return -1;
    for (int done = 0, got; done < target.height; done += got) {
        uint8_t *rows[ROWS_AT_ONCE];
        int count = target.height - done < ROWS_AT_ONCE ? target.height - done : ROWS_AT_ONCE;
        for (int at = 0; at < count; at++) rows[at] = target.data + (done + at) * target.stride;
        if (!(got = (int)library->read(decoder, rows, count))) return -1;
    }
    return region->left - (int)first;
}

int jpeg_decode(const Library *library, const uint8_t *file, size_t length, int left, int top,
                int width, Pixels target) {
    Region region = {left, top, width, target};
    return with_decoder(library, file, length, read_region, &region);
}
