/* Each update is one pass over flat memory. */
#include <math.h>
#include <stddef.h>

#include "asyncrl/core/native.h"

/* Unused moments decay into denormals, which can be 30 times slower on x86. In between these calls they count as 0. */
#ifdef __x86_64__
#include <xmmintrin.h>
static inline unsigned flush_denormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
#define restore_denormals(mode) _mm_setcsr(mode)
#else
#define flush_denormals() 0
#define restore_denormals(mode) (void)(mode)
#endif

VECTORISED static double sum_of_squares(const float *x, size_t n) {
    double total = 0;
    size_t i = 0;
    while (i + 64 <= n) { /* 64 short sums at a time: none waits for another, and float is exact enough */
        float part[64] = {0};
        for (int row = 0; row < 256 && i + 64 <= n; row++, i += 64)
            for (int j = 0; j < 64; j++) part[j] += x[i + j] * x[i + j];
        for (int j = 0; j < 64; j++) total += part[j];
    }
    for (; i < n; i++) total += x[i] * x[i];
    return total;
}

/* A root and a division would take longer than the memory does. With fast-math, gcc refines the processor's estimate
   of 1/sqrt instead, to about 2e-7. That needs finite input: hence the cap, and the caller's check of the gradient. */
#ifndef __clang__
__attribute__((optimize("fast-math")))
#endif
VECTORISED static void rmsprop_update(float *restrict weight, float *restrict square, const float *restrict grad,
                                      size_t n, float scale, float lr, double alpha, float unbias, float eps) {
    float keep = alpha, take = 1 - alpha;
    for (size_t i = 0; i < n; i++) {
        float d = scale * grad[i];
        float g = square[i] = keep * square[i] + take * d * d;
        float divisor = g * unbias + eps;
        weight[i] -= lr * d / sqrtf(divisor < 3e38f ? divisor : 3e38f);
    }
}

VECTORISED static void adam_update(float *restrict weight, float *restrict mean, float *restrict square,
                                   const float *restrict grad, size_t n, float scale, float lr, double beta1,
                                   double beta2, float unbias, float eps) {
    float keep1 = beta1, take1 = 1 - beta1, keep2 = beta2, take2 = 1 - beta2;
    for (size_t i = 0; i < n; i++) {
        float d = scale * grad[i];
        float m = mean[i] = keep1 * mean[i] + take1 * d;
        float v = square[i] = keep2 * square[i] + take2 * d * d;
        weight[i] -= lr * m / (sqrtf(v * unbias) + eps);
    }
}

VECTORISED static void decay_update(float *restrict weight, const float *restrict rate, size_t n, float lr) {
    for (size_t i = 0; i < n; i++) weight[i] -= lr * rate[i] * weight[i];
}
