/* Each update is one pass over flat memory. Tiny values become 0, since denormals are 30 times slower. */
#include <math.h>
#include <stddef.h>

#include "asyncrl/core/native.h"

static inline float at_least(float x, float least) { return fabsf(x) < least ? 0.0f : x; }
#define GRADIENT(x) at_least(x, 1e-15f) /* so that its square is normal too */
#define MOMENT(x) at_least(x, 1e-33f)

VECTORISED static double sum_of_squares(const float *x, size_t n) {
    double total = 0;
    for (size_t start = 0; start < n; start += 4096) {
        size_t end = start + 4096 < n ? start + 4096 : n;
        float part = 0;
#pragma omp simd reduction(+ : part) simdlen(32)
        for (size_t i = start; i < end; i++) part += GRADIENT(x[i]) * GRADIENT(x[i]);
        total += part;
    }
    return total;
}

VECTORISED static void rmsprop_update(float *restrict weight, float *restrict square, const float *restrict grad,
                                      size_t n, float scale, float lr, double alpha, float unbias, float eps) {
    float keep = alpha, take = 1 - alpha;
    for (size_t i = 0; i < n; i++) {
        float d = GRADIENT(scale * grad[i]);
        float g = square[i] = MOMENT(keep * square[i] + take * d * d);
        weight[i] -= lr * d / sqrtf(g * unbias + eps);
    }
}

VECTORISED static void adam_update(float *restrict weight, float *restrict mean, float *restrict square,
                                   const float *restrict grad, size_t n, float scale, float lr, double beta1,
                                   double beta2, float unbias, float eps) {
    float keep1 = beta1, take1 = 1 - beta1, keep2 = beta2, take2 = 1 - beta2;
    for (size_t i = 0; i < n; i++) {
        float d = GRADIENT(scale * grad[i]);
        float m = mean[i] = at_least(keep1 * mean[i] + take1 * d, 1e-25f);
        float v = square[i] = MOMENT(keep2 * square[i] + take2 * d * d);
        weight[i] -= lr * m / (sqrtf(v * unbias) + eps);
    }
}
