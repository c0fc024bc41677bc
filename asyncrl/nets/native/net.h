/* The passes of a network that are not matrix products. */
#pragma once
#include <math.h>
#include <stddef.h>

#include "asyncrl/core/native.h"

enum { LINEAR, RELU, TANH };

#define EXP_SERIES(r) (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)))))))

/* 1 - 2 / (exp(2x) + 1), with exp as a power of two times a short series. The error is about 1e-7. */
static inline float quick_tanh(float x) {
    float y = 2 * (x < -10 ? -10 : x > 10 ? 10 : x);
    int32_t power = (int32_t)(y * 1.44269504f + 64.5f) - 64;
    float r = y - power * 0.693147181f;
    union { int32_t bits; float value; } scale = {(power + 127) << 23};
    return 1 - 2 / (scale.value * EXP_SERIES(r) + 1);
}

VECTORISED static void fill_rows(float *restrict y, const float *restrict bias, size_t m, size_t n) {
    for (size_t i = 0; i < m; i++)
        for (size_t j = 0; j < n; j++) y[i * n + j] = bias[j];
}

typedef float Eight __attribute__((vector_size(32), aligned(4)));

/* y[m, n] += x[m, depth] · w[n, depth]ᵀ, where the depth is a multiple of 16. */
VECTORISED static void add_dot_products(float *restrict y, const float *x, const float *w, size_t m, size_t n,
                                        size_t depth) {
    for (size_t i = 0; i < m; i++)
        for (size_t j = 0; j < n; j++) {
            const Eight *row = (const Eight *)(x + i * depth), *column = (const Eight *)(w + j * depth);
            Eight even = {0}, odd = {0};
            for (size_t k = 0; k < depth / 8; k += 2) even += row[k] * column[k], odd += row[k + 1] * column[k + 1];
            Eight sum = even + odd;
            y[i * n + j] += ((sum[0] + sum[4]) + (sum[2] + sum[6])) + ((sum[1] + sum[5]) + (sum[3] + sum[7]));
        }
}

VECTORISED static void activate_anywhere(float *y, size_t n, int kind) {
    if (kind == RELU)
        for (size_t i = 0; i < n; i++) y[i] = y[i] < 0 ? 0 : y[i];
    if (kind == TANH)
        for (size_t i = 0; i < n; i++) y[i] = quick_tanh(y[i]);
}

#ifdef __x86_64__
#include <immintrin.h>

/* This is quick_tanh, with AVX-512's own instructions for the power of two and the reciprocal. */
__attribute__((target("avx512f,fma"))) static void tanh_avx512(float *y, size_t n) {
    for (size_t i = 0; i < n; i += 16) {
        __mmask16 inside = n - i >= 16 ? 0xFFFF : (1 << (n - i)) - 1;
        __m512 x = _mm512_maskz_loadu_ps(inside, y + i);
        x = _mm512_max_ps(_mm512_set1_ps(-20), _mm512_min_ps(_mm512_set1_ps(20), x + x)); /* a NaN passes through */
        __m512 power = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT);
        __m512 r = x - power * 0.693147181f;
        __m512 sum = _mm512_scalef_ps(EXP_SERIES(r), power) + 1, guess = _mm512_rcp14_ps(sum);
        __m512 inverse = guess + guess * (1 - sum * guess);
        _mm512_mask_storeu_ps(y + i, inside, 1 - 2 * inverse);
    }
}
#endif

static void activate(float *y, size_t n, int kind) {
#ifdef __x86_64__
    if (kind == TANH && __builtin_cpu_supports("avx512f")) return tanh_avx512(y, n);
#endif
    activate_anywhere(y, n, kind);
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

/* Eight running sums let the compiler use a vector, since it may not reorder a single one. */
#define ROW_MEAN(result, n, term)                                                                               \
    float result;                                                                                               \
    {                                                                                                           \
        float part[8] = {0};                                                                                    \
        size_t whole = n / 8 * 8;                                                                               \
        for (size_t start = 0; start < whole; start += 8)                                                       \
            for (size_t lane = 0, j = start; lane < 8; lane++, j++) part[lane] += term;                         \
        result = ((part[0] + part[4]) + (part[2] + part[6])) + ((part[1] + part[5]) + (part[3] + part[7]));     \
        for (size_t j = whole; j < n; j++) result += term;                                                      \
        result /= n;                                                                                            \
    }

/* Writes the row x with mean 0 and variance 1 into z, and returns the factor that scaled it. */
static inline __attribute__((always_inline)) float normalise_row(const float *restrict x, float *restrict z, size_t n,
                                                                 float eps) {
    ROW_MEAN(mean, n, x[j])
    ROW_MEAN(variance, n, (x[j] - mean) * (x[j] - mean))
    float scale = 1 / sqrtf(variance + eps);
    for (size_t j = 0; j < n; j++) z[j] = (x[j] - mean) * scale;
    return scale;
}

VECTORISED static void layer_norm(const float *restrict x, const float *restrict weight, const float *restrict bias,
                                  float *restrict y, size_t m, size_t n, float eps) {
    for (size_t i = 0; i < m; i++, x += n, y += n) {
        normalise_row(x, y, n, eps);
        for (size_t j = 0; j < n; j++) y[j] = y[j] * weight[j] + bias[j];
    }
}

/* Adds to dweight, writes dx, and overwrites dy. */
VECTORISED static void layer_norm_backward(const float *restrict x, const float *restrict weight, float *restrict dy,
                                           float *restrict dx, float *restrict dweight, size_t m, size_t n, float eps) {
    for (size_t i = 0; i < m; i++, x += n, dy += n, dx += n) {
        float scale = normalise_row(x, dx, n, eps);
        for (size_t j = 0; j < n; j++) dweight[j] += dy[j] * dx[j], dy[j] *= weight[j];
        ROW_MEAN(mean, n, dy[j])
        ROW_MEAN(along_row, n, dy[j] * dx[j])
        for (size_t j = 0; j < n; j++) dx[j] = scale * (dy[j] - mean - dx[j] * along_row);
    }
}

#define STANDARDISE(type, real)                                                                                 \
    VECTORISED static void standardise_##type(const type *restrict x, const real *restrict mean,                \
                                              const real *restrict scale, float *restrict y, size_t m, size_t n,\
                                              float limit) {                                                    \
        for (size_t i = 0; i < m; i++)                                                                          \
            for (size_t j = 0; j < n; j++) {                                                                    \
                float z = (x[i * n + j] - mean[j]) * scale[j];                                                  \
                y[i * n + j] = z < -limit ? -limit : z > limit ? limit : z;                                     \
            }                                                                                                   \
    }

/* The mean and the variance of each column. They are summed about the first row, so a constant stays exact. */
#define MOMENTS(type)                                                                                           \
    VECTORISED static void moments_##type(const type *restrict x, double *restrict mean, double *restrict var,  \
                                          size_t m, size_t n) {                                                 \
        for (size_t i = 1; i < m; i++)                                                                          \
            for (size_t j = 0; j < n; j++) {                                                                    \
                double d = (double)x[i * n + j] - (double)x[j];                                                 \
                mean[j] += d, var[j] += d * d;                                                                  \
            }                                                                                                   \
        for (size_t j = 0; j < n; j++) {                                                                        \
            double d = mean[j] / m, spread = var[j] / m - d * d;                                                \
            mean[j] = x[j] + d, var[j] = spread > 0 ? spread : 0;                                               \
        }                                                                                                       \
    }
STANDARDISE(uint8_t, float)
STANDARDISE(float, float)
STANDARDISE(double, double)
MOMENTS(uint8_t)
MOMENTS(float)
MOMENTS(double)
