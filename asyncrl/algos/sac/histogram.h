/* The softmaxes of histogram.py, for rows of n bins. */
#include "asyncrl/nets/native/net.h"

/* exp(x) for x <= 0. It stops at exp(-30), since denormal numbers are slow. A NaN stays one. */
static inline float faint_exp(float x) {
    float y = x < -30 ? -30 : x;
    int32_t power = (int32_t)(y * 1.44269504f + 64.5f) - 64;
    float r = y - power * 0.693147181f;
    union { int32_t bits; float value; } scale = {(power + 127) << 23};
    return scale.value * EXP_SERIES(r);
}

/* Turns logits into probabilities, and writes the mean of the bins' `values` under each row of them. */
VECTORISED static void softmax_means(float *restrict x, const float *restrict values, float *restrict means, size_t m,
                                     size_t n) {
    for (float *row = x; row < x + m * n; row += n) {
        float top = row[0];
        for (size_t j = 1; j < n; j++) top = row[j] > top ? row[j] : top;
        for (size_t j = 0; j < n; j++) row[j] -= top;
    }
    for (size_t i = 0; i < m * n; i++) x[i] = faint_exp(x[i]);
    for (size_t i = 0; i < m; i++, x += n) {
        ROW_MEAN(total, n, x[j])
        ROW_MEAN(weighted, n, x[j] * values[j])
        means[i] = weighted / total;
        for (size_t j = 0; j < n; j++) x[j] *= 1 / (n * total);
    }
}
