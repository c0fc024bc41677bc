/* The arithmetic of small networks on one core: one matrix product, and the passes between layers. */
#include <math.h>
#include <stddef.h>
#include <string.h>

#include "asyncrl/core/native.h"

typedef float vec __attribute__((vector_size(32), aligned(4)));
enum { LANES = 8, TILE_ROWS = 6, BLOCK_ROWS = 96, BLOCK_DEPTH = 256 };
enum { LINEAR, RELU, TANH };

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
    float edge[BLOCK_DEPTH * LANES]; /* b's last columns, padded to a whole vector */
    int whole = n - n % LANES;
    for (int k = 0; k < depth; k += BLOCK_DEPTH) {
        int steps = depth - k < BLOCK_DEPTH ? depth - k : BLOCK_DEPTH;
        const float *panel = b + (ptrdiff_t)k * n;
        for (int s = 0; whole < n && s < steps; s++)
            for (int j = 0; j < LANES; j++) edge[s * LANES + j] = whole + j < n ? panel[s * n + whole + j] : 0;
        for (int block = 0; block < m; block += BLOCK_ROWS)
            for (int j = 0, wide; j < n; j += wide * LANES) {
                wide = j + 2 * LANES <= n ? 2 : 1;
                int packed = j < whole; /* these columns of c are whole vectors in memory */
                for (int next = 1; packed && next < wide * LANES; next++)
                    packed = c.columns[j + next] == c.columns[j] + next;
                for (int i = block; i < m && i < block + BLOCK_ROWS; i += TILE_ROWS) {
                    Matrix from = {a.data, a.rows + i, a.columns + k}, to = {c.data, c.rows + i, c.columns + j};
                    if (wide == 2)
                        tile(2, m - i, steps, from, panel + j, n, to, n - j, packed);
                    else if (j < whole)
                        tile(1, m - i, steps, from, panel + j, n, to, n - j, packed);
                    else
                        tile(1, m - i, steps, from, edge, LANES, to, n - j, 0);
                }
            }
    }
}

/* 1 - 2 / (exp(2x) + 1), with exp as a power of two times a short series. The error is about 1e-7. */
static inline float quick_tanh(float x) {
    float y = 2 * (x < -10 ? -10 : x > 10 ? 10 : x);
    int32_t power = (int32_t)(y * 1.44269504f + 64.5f) - 64;
    float r = y - power * 0.693147181f;
    union { int32_t bits; float value; } scale = {(power + 127) << 23};
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return 1 - 2 / (scale.value * series + 1);
}

VECTORISED static void fill_rows(float *restrict y, const float *restrict bias, size_t m, size_t n) {
    for (size_t i = 0; i < m; i++)
        for (size_t j = 0; j < n; j++) y[i * n + j] = bias[j];
}

VECTORISED static void activate(float *y, size_t n, int kind) {
    if (kind == RELU)
        for (size_t i = 0; i < n; i++) y[i] = y[i] < 0 ? 0 : y[i];
    if (kind == TANH)
        for (size_t i = 0; i < n; i++) y[i] = quick_tanh(y[i]);
}

/* Takes `grad` back through the activation whose output was y, and adds its rows to `bias`. */
VECTORISED static void deactivate(float *restrict grad, const float *restrict y, float *restrict bias, size_t m,
                                  size_t n, int kind) {
    for (size_t i = 0; i < m * n; i++) {
        float d = kind == RELU ? (y[i] > 0 ? grad[i] : 0) : kind == TANH ? grad[i] * (1 - y[i] * y[i]) : grad[i];
        grad[i] = fabsf(d) < 1e-20f ? 0 : d; /* a confident policy's gradients would turn denormal, and slow */
    }
    for (size_t i = 0; i < m; i++)
        for (size_t j = 0; j < n; j++) bias[j] += grad[i * n + j];
}

#define STANDARDISE(type)                                                                                       \
    VECTORISED static void standardise_##type(const type *restrict x, const float *restrict mean,               \
                                              const float *restrict scale, float *restrict y, size_t m, size_t n, \
                                              float limit) {                                                    \
        for (size_t i = 0; i < m; i++)                                                                          \
            for (size_t j = 0; j < n; j++) {                                                                    \
                float z = (x[i * n + j] - mean[j]) * scale[j];                                                  \
                y[i * n + j] = z < -limit ? -limit : z > limit ? limit : z;                                     \
            }                                                                                                   \
    }
STANDARDISE(uint8_t)
STANDARDISE(float)
