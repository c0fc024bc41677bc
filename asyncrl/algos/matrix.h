/* The one matrix product behind every layer, forward and backward. */
#include <stddef.h>

#include "asyncrl/core/native.h"

typedef float vec __attribute__((vector_size(32), aligned(4)));
enum { LANES = 8, TILE_ROWS = 6, BLOCK_ROWS = 96, BLOCK_DEPTH = 256 };

/* Element (i, j) is data[rows[i] + columns[j]]. An image's patches form such a matrix with no copying, and
   swapping the two tables transposes it, so one product serves convolutions and their gradients alike. */
typedef struct {
    float *data;
    const int32_t *rows, *columns;
} Matrix;

/* TILE_ROWS rows by `wide` vectors of c += a·b, held in registers. */
static inline __attribute__((always_inline)) void tile(const int wide, int m, int depth, Matrix a, const float *b,
                                                        ptrdiff_t stride, Matrix c, int n, int packed) {
    vec sum[TILE_ROWS][2] = {{{0}}};
    const float *row[TILE_ROWS];
    for (int i = 0; i < TILE_ROWS; i++) row[i] = a.data + a.rows[i < m ? i : 0];
    for (int k = 0; k < depth; k++, b += stride) {
        ptrdiff_t column = a.columns[k];
#pragma GCC unroll 6
        for (int i = 0; i < TILE_ROWS; i++)
            for (int v = 0; v < wide; v++) sum[i][v] += row[i][column] * *(const vec *)(b + v * LANES);
    }
#pragma GCC unroll 6
    for (int i = 0; i < TILE_ROWS; i++) {
        if (i >= m) break;
        float *to = c.data + c.rows[i];
        for (int v = 0; v < wide; v++) {
            if (packed) {
                *(vec *)(to + c.columns[v * LANES]) += sum[i][v];
            } else {
                float part[LANES];
                *(vec *)part = sum[i][v];
                for (int j = 0; j < LANES && v * LANES + j < n; j++) to[c.columns[v * LANES + j]] += part[j];
            }
        }
    }
}

/* c[m, n] += a[m, depth] · b[depth, n]. The rows of b are contiguous. */
VECTORISED static void multiply(int m, int n, int depth, Matrix a, const float *b, Matrix c) {
    float strip[BLOCK_DEPTH * 2 * LANES] __attribute__((aligned(64)));
    for (int k = 0; k < depth; k += BLOCK_DEPTH)
        for (int block = 0; block < m; block += BLOCK_ROWS)
            for (int j = 0, wide; j < n; j += wide * LANES) {
                int steps = depth - k < BLOCK_DEPTH ? depth - k : BLOCK_DEPTH, stride = n;
                const float *panel = b + (ptrdiff_t)k * n + j;
                wide = j + 2 * LANES <= n ? 2 : 1;
                int packed = j + LANES <= n; /* these columns of c are whole vectors in memory */
                if (!packed) {
                    for (int s = 0; s < steps; s++)
                        for (int v = 0; v < LANES; v++) strip[s * LANES + v] = j + v < n ? panel[s * n + v] : 0;
                    panel = strip, stride = LANES;
                } else if (wide == 2 && m > 3 * TILE_ROWS && n > 4 * LANES) {
                    /* These are read many times, and rows so far apart would evict one another from the cache. */
                    for (int s = 0; s < steps; s++)
                        for (int v = 0; v < 2; v++) ((vec *)strip)[2 * s + v] = ((const vec *)(panel + s * n))[v];
                    panel = strip, stride = 2 * LANES;
                }
                for (int v = 0; packed && v < wide * LANES; v++)
                    packed = c.columns[j + v] == c.columns[j + v / LANES * LANES] + v % LANES;
                for (int i = block; i < m && i < block + BLOCK_ROWS; i += TILE_ROWS) {
                    Matrix from = {a.data, a.rows + i, a.columns + k}, to = {c.data, c.rows + i, c.columns + j};
                    if (wide == 2)
                        tile(2, m - i, steps, from, panel, stride, to, n - j, packed);
                    else
                        tile(1, m - i, steps, from, panel, stride, to, n - j, packed);
                }
            }
}

static void transpose(const float *from, float *to, size_t m, size_t n) {
    for (size_t block = 0; block < m; block += LANES)
        for (size_t j = 0; j < n; j++)
            for (size_t i = block; i < m && i < block + LANES; i++) to[j * m + i] = from[i * n + j];
}
