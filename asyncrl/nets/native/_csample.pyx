"""The distributions' samples and their log-probabilities, from the same random numbers that torch would use.

Callers pass contiguous arrays of the right shapes, with a row for each sample. They are float32 unless it is said.
"""

cimport numpy as cnp
from libc.math cimport INFINITY, expf, fabsf, log1pf, logf, tanhf
from libc.stdint cimport int64_t

cnp.import_array()

cdef float HALF_LOG_TAU = 0.9189385332046727
cdef float LOG_4 = 1.3862943611198906


cdef inline float* floats(cnp.ndarray array) noexcept:
    return <float*>array.data


cdef cnp.ndarray table(cnp.npy_intp rows, cnp.npy_intp columns, int typenum):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2, shape, typenum, 0)


cdef cnp.ndarray zero_for_each_row(cnp.ndarray array):
    return cnp.PyArray_ZEROS(1, array.shape, cnp.NPY_FLOAT32, 0)


def categorical(cnp.ndarray logits, cnp.ndarray uniform, cnp.ndarray counts):
    """Do `Categorical.sample`. `uniform` is [N, choices, the most of the int64 `counts`]."""
    cdef Py_ssize_t i, j, chosen, n, choices = counts.shape[0]
    cdef cnp.ndarray actions = table(logits.shape[0], choices, cnp.NPY_INT64), log_probs = zero_for_each_row(logits)
    cdef float top, total, best, score
    cdef float* row = floats(logits)
    cdef float* draws = floats(uniform)
    for i in range(logits.shape[0] * choices):
        n, top, best, total, chosen = (<int64_t*>counts.data)[i % choices], -INFINITY, -INFINITY, 0, 0
        for j in range(n):
            top = max(top, row[j])
        for j in range(n):
            score = expf(row[j] - top)
            total += score
            score /= -logf(max(draws[j], <float>1e-30))  # This is exp of a logit plus Gumbel noise.
            if score > best:
                best, chosen = score, j
        (<int64_t*>actions.data)[i] = chosen
        floats(log_probs)[i // choices] += row[chosen] - top - logf(total)
        row += n
        draws += uniform.shape[2]
    return actions, log_probs


def gaussian(cnp.ndarray means, cnp.ndarray noise, cnp.ndarray log_std):
    """Do `Gaussian.sample`."""
    cdef Py_ssize_t i, j, n = noise.shape[1]
    cdef cnp.ndarray actions = table(noise.shape[0], n, cnp.NPY_FLOAT32), log_probs = zero_for_each_row(noise)
    cdef float z, std
    for j in range(n):
        std = expf(floats(log_std)[j])
        for i in range(noise.shape[0]):
            z = floats(noise)[i * n + j]
            floats(actions)[i * n + j] = floats(means)[i * n + j] + std * z
            floats(log_probs)[i] -= z * z / 2 + floats(log_std)[j] + HALF_LOG_TAU
    return actions, log_probs


def squashed(cnp.ndarray outputs, cnp.ndarray noise, float least, float most):
    """Do `SquashedGaussian.sample`, with the log deviations clipped to `least` and `most`."""
    cdef Py_ssize_t i, j, n = noise.shape[1]
    cdef cnp.ndarray actions = table(noise.shape[0], n, cnp.NPY_FLOAT32), log_probs = zero_for_each_row(noise)
    cdef float z, x, log_std
    for i in range(noise.shape[0]):
        for j in range(n):
            z, log_std = floats(noise)[i * n + j], floats(outputs)[(2 * i + 1) * n + j]
            log_std = least if log_std < least else most if log_std > most else log_std
            x = floats(outputs)[2 * i * n + j] + z * expf(log_std)
            floats(actions)[i * n + j] = tanhf(x)
            x = 2 * fabsf(x)
            floats(log_probs)[i] += x + 2 * log1pf(expf(-x)) - LOG_4 - z * z / 2 - log_std - HALF_LOG_TAU
    return actions, log_probs


def epsilon_greedy(cnp.ndarray q, cnp.ndarray uniform, float epsilon, float legal_above):
    """Do `EpsilonGreedy.choose`. `uniform` has one column more than `q`."""
    cdef Py_ssize_t i, j, chosen, n = q.shape[1]
    cdef cnp.ndarray actions = table(q.shape[0], 1, cnp.NPY_INT64)
    cdef float best, score
    cdef float* draws
    for i in range(q.shape[0]):
        draws, best, chosen = floats(uniform) + i * (n + 1), -INFINITY, 0
        for j in range(n):
            score = floats(q)[i * n + j]
            if draws[n] < epsilon:
                score = draws[j] + (score > legal_above)
            if score > best:
                best, chosen = score, j
        (<int64_t*>actions.data)[i] = chosen
    return actions


def to_box(cnp.ndarray raw, const double[:] centre, const double[:] reach, const double[:, :] bounds):
    """Do `BoxActions.forward` for a Box of floats. The result is float64, with one row for each action."""
    cdef Py_ssize_t i, j, n = raw.shape[1]
    cdef cnp.ndarray actions = table(raw.shape[0], n, cnp.NPY_FLOAT64)
    cdef double x
    for j in range(n):
        for i in range(raw.shape[0]):
            x = centre[j] + reach[j] * floats(raw)[i * n + j]
            x = bounds[0, j] if x < bounds[0, j] else bounds[1, j] if x > bounds[1, j] else x
            (<double*>actions.data)[i * n + j] = x
    return actions
