/* One step of an LSTM for m rows, after its matrix products. A row of gates is i, f, g, o, and a state is h, c. */
#include "asyncrl/nets/native/net.h"

/* Overwrites the gates with their activations. A sigmoid is (1 + tanh(x / 2)) / 2, so one pass of tanh serves all. */
VECTORISED static void lstm_step(float *restrict gates, const float *restrict before, float *restrict after,
                                 float *restrict squashed, size_t m, size_t n) {
    for (float *row = gates; row < gates + 4 * m * n; row += 4 * n)
        for (size_t j = 0; j < n; j++) row[j] *= 0.5f, row[n + j] *= 0.5f, row[3 * n + j] *= 0.5f;
    activate(gates, 4 * m * n, TANH);
    for (size_t r = 0; r < m; r++) {
        float *i = gates + 4 * n * r, *f = i + n, *g = f + n, *o = g + n;
#pragma GCC ivdep
        for (size_t j = 0; j < n; j++) {
            i[j] = 0.5f + 0.5f * i[j], f[j] = 0.5f + 0.5f * f[j], o[j] = 0.5f + 0.5f * o[j];
            squashed[r * n + j] = after[(2 * r + 1) * n + j] = f[j] * before[(2 * r + 1) * n + j] + i[j] * g[j];
        }
    }
    activate(squashed, m * n, TANH);
    for (size_t r = 0; r < m; r++)
        for (size_t j = 0; j < n; j++) after[2 * r * n + j] = gates[(4 * r + 3) * n + j] * squashed[r * n + j];
}

/* Gradients fade along a sequence, and would turn denormal, and slow. */
static inline float flushed(float x) { return fabsf(x) < 1e-20f ? 0 : x; }

/* `grad` is that of the state after the step. It becomes that of c before it, beside zeros for h. */
VECTORISED static void lstm_step_backward(const float *restrict gates, const float *restrict before,
                                          const float *restrict squashed, float *restrict grad, float *restrict dgates,
                                          size_t m, size_t n) {
    for (size_t r = 0; r < m; r++, gates += 4 * n, dgates += 4 * n, before += 2 * n, grad += 2 * n, squashed += n)
#pragma GCC ivdep
        for (size_t j = 0; j < n; j++) {
            float i = gates[j], f = gates[n + j], g = gates[2 * n + j], o = gates[3 * n + j], s = squashed[j];
            float dh = grad[j], dc = grad[n + j] + dh * o * (1 - s * s);
            dgates[j] = flushed(dc * g * i * (1 - i));
            dgates[n + j] = flushed(dc * before[n + j] * f * (1 - f));
            dgates[2 * n + j] = flushed(dc * i * (1 - g * g));
            dgates[3 * n + j] = flushed(dh * s * o * (1 - o));
            grad[j] = 0, grad[n + j] = flushed(dc * f);
        }
}
