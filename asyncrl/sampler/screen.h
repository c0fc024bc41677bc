/* From Atari palette indices to a small grey frame. Little of a screen changes between steps, so each pass
   does only the rows that did. */
#include <string.h>

#include "asyncrl/core/native.h"

enum { WIDTH = 160, CHUNK = 32 };

/* Updates `seen` and its `grey` from `screen`. Returns 0, to be called again, if `palette` lacks a colour. */
VECTORISED static int to_grey(const uint8_t *screen, uint8_t *seen, uint8_t *grey, uint8_t *changed, int height,
                              const int16_t *palette) {
    for (int start = 0; start < height * WIDTH; start += CHUNK) {
        uint64_t ours[CHUNK / 8], theirs[CHUNK / 8], differs = 0;
        for (int i = 0; i < CHUNK / 8; i++) {
            memcpy(ours + i, seen + start + 8 * i, 8);
            memcpy(theirs + i, screen + start + 8 * i, 8);
            differs |= ours[i] ^ theirs[i];
        }
        if (!differs) continue;
        int missing = 0;
        for (int i = start; i < start + CHUNK; i++) {
            missing |= palette[screen[i]];
            grey[i] = palette[screen[i]];
        }
        if (missing < 0) return 0;
        memcpy(seen + start, screen + start, CHUNK);
        changed[start / WIDTH] = 1;
    }
    return 1;
}

/* Output i is the sum over k < taps of weights[i * taps + k] times input first[i] + k. */
typedef struct {
    int size, taps;
    const int64_t *first;
    const float *weights;
} Axis;

/* The maximum of two grey screens, resized by area. */
VECTORISED static void pool_and_resize(const uint8_t *a, const uint8_t *b, const uint8_t *changed, Axis rows,
                                       Axis columns, uint8_t *frame) {
    for (int y = 0; y < rows.size; y++) {
        if (!memchr(changed + rows.first[y], 1, rows.taps)) continue;
        float line[WIDTH] = {0};
        for (int k = 0; k < rows.taps; k++) {
            const uint8_t *p = a + (rows.first[y] + k) * WIDTH, *q = b + (rows.first[y] + k) * WIDTH;
            float weight = rows.weights[y * rows.taps + k];
            for (int x = 0; x < WIDTH; x++) line[x] += weight * (p[x] > q[x] ? p[x] : q[x]);
        }
        for (int x = 0; x < columns.size; x++) {
            float sum = 0.5f;
            for (int k = 0; k < columns.taps; k++)
                sum += columns.weights[x * columns.taps + k] * line[columns.first[x] + k];
            frame[y * columns.size + x] = (uint8_t)sum;
        }
    }
}
