"""The clipped surrogate loss with its entropy bonus, and its gradient with respect to the actor's outputs.

Callers pass contiguous arrays. Row i of `outputs` belongs to step `index[i]` of the rollout.
"""

from libc.math cimport INFINITY, expf, expm1f, fabsf, logf
from libc.stdint cimport int64_t

cdef enum:
    POLICY_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION

cdef float HALF_LOG_TAU = 0.9189385332046727


cdef class Loss:
    """Each step counts `weight` times in the gradients. `sums` adds up the unweighted terms, in the enum's order."""

    cdef const float[::1] old_log_probs, advantages
    cdef double[::1] sums
    cdef float clip, entropy_weight, weight

    def __init__(self, old_log_probs, advantages, float clip, float entropy_weight, float weight, sums):
        self.old_log_probs = old_log_probs
        self.advantages = advantages
        self.clip = clip
        self.entropy_weight = entropy_weight
        self.weight = weight
        self.sums = sums

    cdef float add_step(self, int64_t step, float log_prob, float entropy) except? -1:
        """Returns the loss's derivative with respect to `log_prob`."""
        cdef float log_ratio = log_prob - self.old_log_probs[step], advantage = self.advantages[step]
        cdef bint is_clamped = log_ratio > 20
        log_ratio = 20 if is_clamped else log_ratio
        cdef float change = expm1f(log_ratio), gain = (1 + change) * advantage
        cdef float clipped_gain = (1 + min(max(change, -self.clip), self.clip)) * advantage
        self.sums[<int>POLICY_LOSS] -= min(gain, clipped_gain)
        self.sums[<int>ENTROPY] += entropy
        self.sums[<int>APPROX_KL] += change - log_ratio
        self.sums[<int>CLIP_FRACTION] += fabsf(change) > self.clip
        return 0 if is_clamped or clipped_gain < gain else -self.weight * gain

    def categorical(self, const int64_t[::1] index, float[:, ::1] outputs, const int64_t[:, ::1] actions,
                    const int64_t[::1] counts, float[:, ::1] grad):
        """The `outputs` are the logits of several choices side by side. They are turned into log-probabilities."""
        cdef Py_ssize_t i, j, choice, start
        cdef float top, total, shift, log_prob, entropy, own_entropy, slope, bonus = self.weight * self.entropy_weight
        cdef float* logits
        cdef float* probs
        for i in range(len(index)):
            logits, probs, log_prob, entropy = &outputs[i, 0], &grad[i, 0], 0, 0
            start = 0
            for choice in range(len(counts)):
                if not 0 <= actions[index[i], choice] < counts[choice]:
                    raise ValueError(f"a raw action is {actions[index[i], choice]}, out of {counts[choice]} choices")
                top, total = -INFINITY, 0
                for j in range(start, start + counts[choice]):
                    top = max(top, logits[j])
                for j in range(start, start + counts[choice]):
                    probs[j] = expf(logits[j] - top)
                    total += probs[j]
                shift = logf(total)
                for j in range(start, start + counts[choice]):
                    probs[j] /= total
                    logits[j] = logits[j] - top - shift
                    entropy -= probs[j] * logits[j]
                log_prob += logits[start + actions[index[i], choice]]
                start += counts[choice]
            slope = self.add_step(index[i], log_prob, entropy)
            start = 0
            for choice in range(len(counts)):
                own_entropy = 0
                for j in range(start, start + counts[choice]):
                    own_entropy -= probs[j] * logits[j]
                for j in range(start, start + counts[choice]):
                    probs[j] *= bonus * (logits[j] + own_entropy) - slope
                probs[start + actions[index[i], choice]] += slope
                start += counts[choice]

    def gaussian(self, const int64_t[::1] index, const float[:, ::1] outputs, const float[:, ::1] actions,
                 const float[::1] log_std, const float[:, ::1] bound_weights, float[:, ::1] grad,
                 float[::1] log_std_grad):
        """`bound_weights` is [2, K]. It weights the squared distance of a mean below -1, and that of one above 1."""
        cdef Py_ssize_t i, j, width = len(log_std)
        cdef float log_prob, slope, mean, gap, beyond, spread = HALF_LOG_TAU * width
        cdef float[::1] precision = log_std_grad.copy()
        for j in range(width):
            spread += log_std[j]
            precision[j] = expf(-2 * log_std[j])
            log_std_grad[j] -= self.weight * self.entropy_weight * len(index)
        for i in range(len(index)):
            log_prob = -spread
            for j in range(width):
                gap = actions[index[i], j] - outputs[i, j]
                log_prob -= 0.5 * gap * gap * precision[j]
            slope = self.add_step(index[i], log_prob, spread + 0.5 * width)
            for j in range(width):
                mean = outputs[i, j]
                gap = actions[index[i], j] - mean
                beyond = bound_weights[0, j] * min(mean + 1, 0) + bound_weights[1, j] * max(mean - 1, 0)
                grad[i, j] = slope * gap * precision[j] + 2 * self.weight * beyond
                log_std_grad[j] += slope * (gap * gap * precision[j] - 1)


def add_shortfall(const float[:, ::1] log_probs, const int64_t[::1] counts, float floor, float illegal, float weight,
                  float[:, ::1] grad):
    """Adds the gradient of `weight` times `Categorical.shortfall`. An action below `illegal` does not count."""
    cdef Py_ssize_t i, j, choice, start, legal, rare
    cdef float limit
    for i in range(len(log_probs)):
        start = 0
        for choice in range(len(counts)):
            legal = rare = 0
            for j in range(start, start + counts[choice]):
                legal += log_probs[i, j] > illegal
            limit = logf(floor / legal)
            for j in range(start, start + counts[choice]):
                if illegal < log_probs[i, j] < limit:
                    rare += 1
                    grad[i, j] -= weight / legal
            if rare:
                for j in range(start, start + counts[choice]):
                    grad[i, j] += weight / legal * rare * expf(log_probs[i, j])
            start += counts[choice]
