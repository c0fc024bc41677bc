# cython: boundscheck=False, wraparound=False
"""SAC's losses, and their gradients with respect to the networks' outputs. Callers pass float32 of the right shapes."""

from libc.math cimport asinhf, expf, fabsf

import numpy as np

cdef extern from "asyncrl/algos/sac/histogram.h":
    void softmax_means(float*, const float*, float*, size_t, size_t)


cdef class Values:
    """Both critics' [2, N] values `q`, from their outputs: one number each, or the logits of these `bins`."""

    cdef readonly object q
    cdef float[:, ::1] values, shares
    cdef float[:, :, ::1] probs
    cdef const float[::1] bins

    def __init__(self, list outputs, bins):
        self.probs = np.array(outputs)
        self.bins = bins
        self.values = self.q = self.probs.base[..., 0].copy()
        if bins is not None:
            softmax_means(&self.probs[0, 0, 0], &self.bins[0], &self.values[0, 0], self.q.size, len(bins))

    def soft(self, const float[:] log_probs, float temperature, float pessimism):
        """Do `soft_values`."""
        cdef Py_ssize_t i, n = len(log_probs)
        cdef float[::1] soft = np.empty(n, np.float32)
        cdef float first, second
        self.shares = np.empty_like(self.q)
        for i in range(n):
            first, second = self.values[0, i], self.values[1, i]
            self.shares[0, i] = (1 + pessimism * ((first < second) - (first > second))) / 2
            self.shares[1, i] = 1 - self.shares[0, i]
            soft[i] = self.shares[0, i] * first + self.shares[1, i] * second - temperature * log_probs[i]
        return soft.base

    def soft_slopes(self):
        """Return the gradient of the sum of what `soft` has just returned."""
        cdef Py_ssize_t c, i, j
        cdef float[:, :, ::1] slopes = np.empty_like(self.probs.base)
        for c in range(2):
            for i in range(slopes.shape[1]):
                if self.bins is None:
                    slopes[c, i, 0] = self.shares[c, i]
                    continue
                for j in range(slopes.shape[2]):
                    slopes[c, i, j] = self.shares[c, i] * self.probs[c, i, j] * (self.bins[j] - self.values[c, i])
        return slopes.base

    def loss_slopes(self, const float[:] targets, const float[:, ::1] spread, const float[:] weights):
        """Return the gradient of the mean weighted loss, each row's larger error, and the mean squared error."""
        cdef Py_ssize_t c, i, j, n = len(targets)
        cdef float[:, :, ::1] slopes = np.empty_like(self.probs.base)
        cdef float[::1] errors = np.zeros(n, np.float32)
        cdef float error, weight, loss = 0
        for c in range(2):
            for i in range(n):
                error, weight = self.values[c, i] - targets[i], weights[i] / (2 * n)
                errors[i] = max(errors[i], fabsf(error))
                loss += weight * error * error
                if self.bins is None:
                    slopes[c, i, 0] = 2 * weight * error
                    continue
                for j in range(slopes.shape[2]):
                    slopes[c, i, j] = weight * (self.probs[c, i, j] - spread[i, j])
        return slopes.base, errors.base, loss


def spread(const float[:] targets, const float[::1] places, float blur, float limit):
    """Do `Histogram.spread`."""
    cdef Py_ssize_t i, j, n = len(targets)
    cdef float[:, ::1] probs = np.empty((n, len(places)), np.float32)
    cdef float[::1] means = np.empty(n, np.float32)
    cdef float centre, sharpness = -0.5 / (blur * blur)
    for i in range(n):
        centre = asinhf(-limit if targets[i] < -limit else limit if targets[i] > limit else targets[i])
        for j in range(probs.shape[1]):
            probs[i, j] = sharpness * (places[j] - centre) * (places[j] - centre)
    softmax_means(&probs[0, 0], &places[0], &means[0], n, len(places))
    return probs.base


def actor_slopes(const float[:, ::1] outputs, const float[:, ::1] noise, const float[:, ::1] actions,
                 const float[:, :] slopes, float temperature, float least, float most):
    """Return the gradient of the actor's mean loss, from the `slopes` of the values with respect to its actions."""
    cdef Py_ssize_t i, j, n = actions.shape[0], k = actions.shape[1]
    cdef float[:, ::1] grad = np.zeros((n, 2 * k), np.float32)
    cdef float action, log_std
    for i in range(n):
        for j in range(k):
            action, log_std = actions[i, j], outputs[i, k + j]
            grad[i, j] = (2 * temperature * action - slopes[i, j] * (1 - action * action)) / n
            if least <= log_std <= most:
                grad[i, k + j] = grad[i, j] * noise[i, j] * expf(log_std) - temperature / n
    return grad.base
