/* Decoding the pixels of a PNG that has one byte for each, such as a mask.
 *
 * Such a stream is mostly long runs, which zlib copies and sums a byte at a time. Anything unusual
 * is refused, even where zlib allows it, and the caller then leaves the file to the library.
 */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define MAX_BITS 15
#define QUICK_BITS 10
#define MAX_SYMBOLS 288
#define END_OF_BLOCK 256

typedef struct {
    const uint8_t *next, *end;
    uint64_t bits;
    int count; /* negative once more bits have been taken than the stream has */
} Input;

/* Makes 56 bits available, or all that are left. Returns 0 if the stream was too short. */
static inline int refill(Input *in) {
    if (in->count < 0) return 0;
    for (; in->count < 56 && in->next < in->end; in->count += 8)
        in->bits |= (uint64_t)*in->next++ << in->count;
    return 1;
}

static inline int take(Input *in, int count) {
    int value = (int)(in->bits & ((1u << count) - 1));
    in->bits >>= count, in->count -= count;
    return value;
}

/* Skips to the next whole byte and returns `count` bytes from there, or NULL. */
static const uint8_t *take_bytes(Input *in, ptrdiff_t count) {
    if (in->count < 0) return NULL;
    const uint8_t *start = in->next - in->count / 8;
    if (in->end - start < count) return NULL;
    *in = (Input){start + count, in->end, 0, 0};
    return start;
}

/* A canonical Huffman code. */
typedef struct {
    uint16_t counts[MAX_BITS + 1], symbols[MAX_SYMBOLS]; /* both in the order of length */
    uint16_t quick[1 << QUICK_BITS]; /* 16 * symbol + length by the next bits, or 0 if longer */
} Code;

/* Returns whether the lengths give every string of bits exactly one meaning. */
static int make_code(Code *code, const uint8_t *lengths, int count) {
    int filled = 0, word = 0;
    memset(code, 0, sizeof *code);
    for (int length = 1; length <= MAX_BITS; length++) {
        word *= 2;
        for (int symbol = 0; symbol < count; symbol++) {
            if (lengths[symbol] != length) continue;
            if (word >> length) return 0;
            int reversed = 0;
            for (int bit = 0; bit < length; bit++) reversed = 2 * reversed + (word >> bit & 1);
            for (; length <= QUICK_BITS && reversed < 1 << QUICK_BITS; reversed += 1 << length)
                code->quick[reversed] = (uint16_t)(16 * symbol + length);
            code->symbols[filled++] = (uint16_t)symbol, code->counts[length]++, word++;
        }
    }
    return word == 1 << MAX_BITS;
}

static inline int take_symbol(Input *in, const Code *code) {
    int known = code->quick[in->bits & ((1 << QUICK_BITS) - 1)];
    if (known) return take(in, known % 16), known / 16;
    /* `rank` counts from the first word of each length. A complete code ends the loop. */
    for (int length = 1, rank = 0, shorter = 0;; length++) {
        rank = 2 * rank + take(in, 1);
        if (rank < code->counts[length]) return code->symbols[shorter + rank];
        rank -= code->counts[length], shorter += code->counts[length];
    }
}

static int make_fixed_codes(Code *items, Code *distances) {
    uint8_t lengths[MAX_SYMBOLS];
    memset(lengths, 5, 32);
    make_code(distances, lengths, 32);
    for (int at = 0; at < MAX_SYMBOLS; at++)
        lengths[at] = at < 144 || at >= 280 ? 8 : at < 256 ? 9 : 7;
    return make_code(items, lengths, MAX_SYMBOLS);
}

static int read_codes(Input *in, Code *items, Code *distances) {
    static const uint8_t order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    uint8_t lengths[MAX_SYMBOLS + 32] = {0};
    int item_count = 257 + take(in, 5), distance_count = 1 + take(in, 5), given = 4 + take(in, 4);
    for (int at = 0; at < given && refill(in); at++) lengths[order[at]] = (uint8_t)take(in, 3);
    if (item_count > 286 || distance_count > 30 || !make_code(items, lengths, 19)) return 0;
    for (int at = 0, total = item_count + distance_count; at < total;) {
        if (!refill(in)) return 0;
        int length = take_symbol(in, items), repeats = 1;
        if (length == 16 && at) length = lengths[at - 1], repeats = 3 + take(in, 2);
        else if (length == 17) length = 0, repeats = 3 + take(in, 3);
        else if (length == 18) length = 0, repeats = 11 + take(in, 7);
        if (length > MAX_BITS || repeats > total - at) return 0;
        memset(lengths + at, length, repeats);
        at += repeats;
    }
    return make_code(distances, lengths + item_count, distance_count) &&
           make_code(items, lengths, item_count);
}

typedef struct {
    uint8_t *start, *next, *end;
    int window;
} Output;

/* Lengths and distances both come in groups of symbols, each group with one more extra bit. */
static inline int take_amount(Input *in, int symbol, int group) {
    int extra = symbol / group - 1;
    return extra < 1 ? symbol : ((group + symbol % group) << extra) + take(in, extra);
}

static int read_coded_block(Input *in, Output *out, const Code *items, const Code *distances) {
    while (refill(in)) {
        int symbol = take_symbol(in, items);
        if (symbol == END_OF_BLOCK) return 1;
        if (symbol > 285 || out->next == out->end) return 0;
        if (symbol < END_OF_BLOCK) {
            *out->next++ = (uint8_t)symbol;
            continue;
        }
        int length = symbol == 285 ? 258 : 3 + take_amount(in, symbol - 257, 4);
        int distance = 1 + take_amount(in, take_symbol(in, distances), 2);
        if (distance > out->window || distance > out->next - out->start) return 0;
        if (length > out->end - out->next) return 0;
        const uint8_t *from = out->next - distance;
        if (distance == 1) memset(out->next, *from, length);
        else if (distance >= length) memcpy(out->next, from, length);
        else for (int at = 0; at < length; at++) out->next[at] = from[at];
        out->next += length;
    }
    return 0;
}

static int read_stored_block(Input *in, Output *out) {
    const uint8_t *head = take_bytes(in, 4), *data;
    if (!head || (head[0] ^ head[2]) != 255 || (head[1] ^ head[3]) != 255) return 0;
    int length = head[0] + 256 * head[1];
    if (length > out->end - out->next || !(data = take_bytes(in, length))) return 0;
    memcpy(out->next, data, length);
    out->next += length;
    return 1;
}

#define LANES 16
#define MAX_STEPS 4096 /* a lane's sum of sums then fits 32 bits */
#define MODULUS 65521

static uint32_t adler32(const uint8_t *data, size_t size) {
    uint64_t low = 1, high = 0;
    while (size >= LANES) {
        size_t steps = size / LANES < MAX_STEPS ? size / LANES : MAX_STEPS;
        uint32_t sums[LANES] = {0}, sums_of_sums[LANES] = {0};
        for (size_t step = 0; step < steps; step++, data += LANES)
            for (int at = 0; at < LANES; at++) sums_of_sums[at] += sums[at] += data[at];
        high += low * steps * LANES;
        for (uint64_t at = 0; at < LANES; at++)
            low += sums[at], high += (uint64_t)LANES * sums_of_sums[at] - at * sums[at];
        low %= MODULUS, high %= MODULUS, size -= steps * LANES;
    }
    while (size--) high += low += *data++;
    return (uint32_t)(high % MODULUS << 16 | low % MODULUS);
}

/* Returns whether the input is one sound zlib stream that exactly fills the output. */
static int inflate_all(Input in, Output out) {
    const uint8_t *head = take_bytes(&in, 2);
    if (!head || head[0] % 16 != 8 || head[0] >= 128 || head[1] & 32) return 0;
    if ((256 * head[0] + head[1]) % 31) return 0;
    out.window = 256 << head[0] / 16;
    for (int is_last = 0; !is_last;) {
        Code items, distances;
        if (!refill(&in)) return 0;
        is_last = take(&in, 1);
        int kind = take(&in, 2);
        int is_coded = kind == 1 ? make_fixed_codes(&items, &distances)
                                 : kind == 2 && read_codes(&in, &items, &distances);
        if (is_coded ? !read_coded_block(&in, &out, &items, &distances)
                     : kind != 0 || !read_stored_block(&in, &out))
            return 0;
    }
    const uint8_t *sum = take_bytes(&in, 4);
    if (!sum || in.next != in.end || out.next != out.end) return 0;
    uint32_t expected = (uint32_t)sum[0] << 24 | sum[1] << 16 | sum[2] << 8 | sum[3];
    return adler32(out.start, out.end - out.start) == expected;
}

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

int png_decode(const uint8_t *stream, ptrdiff_t length, Pixels target) {
    size_t line = 1 + (size_t)target.width, size = line * target.height;
    uint8_t *zeros = malloc(line + size);
    if (!zeros) return 0;
    uint8_t *rows = (uint8_t *)memset(zeros, 0, line) + line;
    int is_sound = inflate_all((Input){stream, stream + length, 0, 0},
                               (Output){rows, rows, rows + size, 0});
    for (int y = 0; is_sound && y < target.height; y++, rows += line) {
        uint8_t *row = target.data + y * target.stride;
        is_sound = unfilter(rows[0], rows + 1, y ? row - target.stride : zeros, row, target.width);
    }
    free(zeros);
    return is_sound;
}
