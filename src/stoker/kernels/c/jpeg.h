/* Decoding part of a JPEG file, with the libjpeg-turbo that Pillow has loaded. */
#include "kernels.h"

typedef struct Decoder Decoder;
typedef struct Errors Errors;

/* In the order of `_FUNCTIONS` in jpeg.py. */
typedef struct {
    Errors *(*std_error)(Errors *);
    void (*create)(Decoder *, int version, size_t size);
    void (*from_memory)(Decoder *, const unsigned char *, unsigned long);
    int (*read_header)(Decoder *, int needs_image);
    int (*start)(Decoder *);
    void (*crop)(Decoder *, unsigned *left, unsigned *width);
    unsigned (*skip)(Decoder *, unsigned rows);
    unsigned (*read)(Decoder *, uint8_t **rows, unsigned count);
    void (*destroy)(Decoder *);
    int version, size; /* of its interface and its decoder, which `create` checks */
} Library;

#define DECODER_BYTES 1024
/* How much wider than the region a target must be. */
#define SPARE_COLUMNS 48

/* Whether Pillow would decode it to that size without an error, whatever its scan holds. */
int jpeg_is_sound(const Library *library, const uint8_t *file, size_t length, int width, int height);

/* The target's rows, from `top` on. Returns the column where `left` has come to lie, or -1 if
 * the library had any complaint. */
int jpeg_decode(const Library *library, const uint8_t *file, size_t length, int left, int top,
                int width, Pixels target);
