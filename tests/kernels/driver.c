/* Runs one kernel without Python, for an emulator: driver KERNEL VERSION NUMBER... <in >out
 * The numbers are the source's size, the target's, and then the kernel's own arguments. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

int main(int count, char **words) {
    const char *kernel = words[1];
    if (!strcmp(kernel, "versions"))
        return printf("%s %s\n", PORTABLE.name, vector_version()->name) < 0;
    const Version *version = strcmp(words[2], PORTABLE.name) ? vector_version() : &PORTABLE;
    int n[4 + MAX_NUMBERS] = {0};
    double numbers[4 + MAX_NUMBERS];
    for (int at = 3; at < count; at++) n[at - 3] = (int)(numbers[at - 3] = atof(words[at]));
    Pixels source = {calloc(n[0] * n[1], 4), 4 * n[0], n[0], n[1]};
    Pixels target = {calloc(n[2] * n[3], 4), 4 * n[2], n[2], n[3]};
    uint32_t table[256];
    uint64_t sum = 0;
    if (!fread(source.data, source.stride * source.height, 1, stdin)) return 1;
    if (!strcmp(kernel, "lookup") && !fread(table, sizeof table, 1, stdin)) return 1;
    if (!strcmp(kernel, "resize")) {
        Axis x = {n[5], n[6], n[7], n[8], atof(words[12]), atof(words[13])};
        Axis y = {n[11], n[12], n[13], n[14], atof(words[18]), atof(words[19])};
        if (resize(version, source, target, n[4], x, y, n[17])) return 1;
    } else if (strcmp(kernel, "lookup") && strcmp(kernel, "luma_sum")) {
        if (!fread(target.data, target.stride * target.height, 1, stdin)) return 1;
        if (apply_step(kernel, version, source, target, numbers + 4, count - 7)) return 1;
    }
    for (int y = 0; y < source.height; y++) {
        uint8_t *in = source.data + y * source.stride;
        uint8_t *out = target.data + (y < target.height ? y : 0) * target.stride;
        if (!strcmp(kernel, "lookup")) version->lookup(in, 4, table, (uint32_t *)out, n[0]);
        if (!strcmp(kernel, "luma_sum")) sum += version->luma_sum(in, n[0]);
    }
    if (sum) memcpy(target.data, &sum, sizeof sum);
    return !fwrite(target.data, target.stride * target.height, 1, stdout);
}
