"""An LSTM's passes through a whole sequence, in which episodes begin at any step."""

cimport numpy as cnp
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from asyncrl.nets.native.matrix cimport Matrix, multiply, transpose

import numpy as np

cnp.import_array()

cdef extern from "asyncrl/nets/native/lstm.h" nogil:
    void fill_rows(float*, float*, size_t, size_t)
    void lstm_step(float*, float*, float*, float*, size_t, size_t)
    void lstm_step_backward(float*, float*, float*, float*, float*, size_t, size_t)

cdef enum:  # A matrix has tables of offsets: one for its columns, and one for the rows of its kind of array.
    COLUMNS, INPUTS, STATES, GATES


cdef inline float* at(cnp.ndarray array, Py_ssize_t t) noexcept:
    return <float*>(array.data + t * array.strides[0])


cdef class Sequence:
    """One pass over [T, B] steps, with what its backward pass needs. Callers pass contiguous arrays that fit."""

    cdef readonly cnp.ndarray after  # Each step's [B, 2·n] state.
    cdef cnp.ndarray x, first, gates, before, squashed, tables
    cdef list weights

    def __init__(self, cnp.ndarray x, cnp.ndarray first, cnp.ndarray state, list weights):
        """`weights` are an LSTMCell's four, in its order and its layout."""
        cdef Py_ssize_t t, length = x.shape[0], m = x.shape[1], inputs = x.shape[2], n = state.shape[1] // 2
        cdef cnp.ndarray flipped = np.empty((inputs + n, 4 * n), np.float32), bias = weights[2] + weights[3]
        self.x = x
        self.weights = weights
        self.first = first
        self.gates = np.empty((length, m, 4 * n), np.float32)
        self.before = np.empty((length, m, 2 * n), np.float32)
        self.after = np.empty((length, m, 2 * n), np.float32)
        self.squashed = np.empty((length, m, n), np.float32)
        self.tables = np.empty((4, max(length * m, 4 * n, inputs)), np.int32)
        for t in range(self.tables.shape[1]):
            self.table(COLUMNS)[t] = t
            self.table(INPUTS)[t] = t * inputs
            self.table(STATES)[t] = t * 2 * n
            self.table(GATES)[t] = t * 4 * n
        transpose(at(weights[0], 0), at(flipped, 0), 4 * n, inputs)
        transpose(at(weights[1], 0), at(flipped, inputs), 4 * n, n)
        for t in range(length):
            memcpy(at(self.before, t), at(self.after, t - 1) if t else at(state, 0), 2 * m * n * sizeof(float))
            self.forget(at(self.before, t), t)
            fill_rows(at(self.gates, t), at(bias, 0), m, 4 * n)
            gates = self.matrix(self.gates, t, GATES)
            multiply(m, 4 * n, inputs, self.matrix(x, t, INPUTS), at(flipped, 0), gates)
            multiply(m, 4 * n, n, self.matrix(self.before, t, STATES), at(flipped, inputs), gates)
            lstm_step(at(self.gates, t), at(self.before, t), at(self.after, t), at(self.squashed, t), m, n)

    cdef int32_t* table(self, int kind) noexcept:
        return <int32_t*>at(self.tables, kind)

    cdef Matrix matrix(self, cnp.ndarray array, Py_ssize_t t, int kind) noexcept:
        return Matrix(at(array, t), self.table(kind), self.table(COLUMNS))

    cdef Matrix transposed(self, cnp.ndarray array, int kind) noexcept:
        return Matrix(at(array, 0), self.table(COLUMNS), self.table(kind))

    cdef void forget(self, float* states, Py_ssize_t t) noexcept:
        cdef Py_ssize_t b, size = self.before.shape[2]
        for b in range(self.before.shape[1]):
            if (<uint8_t*>at(self.first, t))[b]:
                memset(states + b * size, 0, size * sizeof(float))

    def backward(self, cnp.ndarray dafter, bint to_input):
        """Return the gradients of x (empty unless asked for), the first state and the weights, from that of `after`."""
        cdef Py_ssize_t t, j, length = dafter.shape[0], m = dafter.shape[1], n = dafter.shape[2] // 2
        cdef Py_ssize_t inputs = self.x.shape[2]
        cdef cnp.ndarray dgates = np.empty_like(self.gates), dstate = np.zeros((m, 2 * n), np.float32)
        cdef cnp.ndarray dx = np.zeros((length * to_input, m, inputs), np.float32)
        cdef cnp.ndarray flipped = np.zeros((inputs + n, 4 * n), np.float32)
        cdef float* grad = at(dstate, 0)
        cdef float* own
        for t in reversed(range(length)):
            own = at(dafter, t)
            for j in range(2 * m * n):
                grad[j] += own[j]
            lstm_step_backward(at(self.gates, t), at(self.before, t), at(self.squashed, t), grad, at(dgates, t), m, n)
            multiply(m, n, 4 * n, self.matrix(dgates, t, GATES), at(self.weights[1], 0), self.matrix(dstate, 0, STATES))
            self.forget(grad, t)
        # The other products wait for no step, and so take all of them at once.
        m *= length
        if to_input:
            multiply(m, inputs, 4 * n, self.matrix(dgates, 0, GATES), at(self.weights[0], 0), self.matrix(dx, 0, INPUTS))
        multiply(inputs, 4 * n, m, self.transposed(self.x, INPUTS), at(dgates, 0), self.matrix(flipped, 0, GATES))
        multiply(n, 4 * n, m, self.transposed(self.before, STATES), at(dgates, 0), self.matrix(flipped, inputs, GATES))
        dbias = dgates.reshape(m, -1).sum(0)
        return [dx, dstate, flipped[:inputs].T, flipped[inputs:].T, dbias, dbias.copy()]
