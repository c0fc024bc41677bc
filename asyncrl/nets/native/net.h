/* The passes of a network that are not matrix products. */
#include <math.h>
#include <stddef.h>

#include "asyncrl/core/native.h"

enum { LINEAR, RELU, TANH };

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

VECTORISED static void activate_anywhere(float *y, size_t n, int kind) {
    if (kind == RELU)
        for (size_t i = 0; i < n; i++) y[i] = y[i] < 0 ? 0 : y[i];
    if (kind == TANH)
        for (size_t i = 0; i < n; i++) y[i] = quick_tanh(y[i]);
}

#ifdef __x86_64__
__attribute__((target("avx512f,fma"))) static void tanh_avx512(float *y, size_t n) {
    for (size_t i = 0; i < n; i++) y[i] = quick_tanh(y[i]);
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
STANDARDISE(uint8_t)
STANDARDISE(float)
MOMENTS(uint8_t)
MOMENTS(float)
MOMENTS(double)
