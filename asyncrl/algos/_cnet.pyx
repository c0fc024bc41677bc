"""Forward and backward passes of a stack of convolutions and dense layers, and sampling of discrete actions.

For networks this small, torch spends more time on each call than on the arithmetic. Callers pass contiguous arrays.
"""

cimport numpy as cnp
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

import numpy as np

cnp.import_array()

cdef extern from "asyncrl/algos/net.h" nogil:
    ctypedef struct Matrix:
        float* data
        int32_t* rows
        int32_t* columns

    void multiply(int m, int n, int depth, Matrix a, float* b, Matrix c)
    void fill_rows(float*, float*, size_t, size_t)
    void activate(float*, size_t, int)
    void deactivate(float*, float*, float*, size_t, size_t, int)
    void standardise_uint8_t(uint8_t*, float*, float*, float*, size_t, size_t, float)
    void standardise_float(float*, float*, float*, float*, size_t, size_t, float)


cdef inline float* floats(cnp.ndarray array) noexcept:
    return <float*>array.data


cdef inline int32_t* ints(cnp.ndarray array) noexcept:
    return <int32_t*>array.data


cdef cnp.ndarray empty(cnp.npy_intp rows, cnp.npy_intp columns):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT32, 0)


cdef class Layer:
    """Output (place, j) of a sample is the sum over k of input[places[place] + patch[k]] · weight[k, j].

    A dense layer has one place. The tables cover `chunk` samples, which is as many as a pass takes at once.
    """

    cdef cnp.ndarray in_rows, patch, out_rows, counting
    cdef int inputs, places, depth, width, activation, chunk

    def __init__(self, int inputs, places, patch, int width, int activation, int chunk):
        self.inputs, self.places, self.depth = inputs, len(places), len(patch)
        self.width, self.activation, self.chunk = width, activation, chunk
        self.in_rows = (np.arange(chunk)[:, None] * inputs + places).astype(np.int32)
        self.patch = np.asarray(patch, np.int32)
        self.out_rows = np.arange(max(chunk * self.places, self.depth), dtype=np.int32) * np.int32(width)
        self.counting = np.arange(width, dtype=np.int32)

    cdef void forward(self, float* x, float* weight, float* bias, float* y, int samples) noexcept:
        cdef int rows = samples * self.places
        fill_rows(y, bias, rows, self.width)
        multiply(rows, self.width, self.depth, Matrix(x, ints(self.in_rows), ints(self.patch)), weight,
                 Matrix(y, ints(self.out_rows), ints(self.counting)))
        activate(y, rows * self.width, self.activation)

    cdef void backward(self, float* x, float* y, float* dy, float* dweight, float* dbias, float* transposed,
                       float* dx, int samples) noexcept:
        cdef int rows = samples * self.places
        deactivate(dy, y, dbias, rows, self.width, self.activation)
        multiply(self.depth, self.width, rows, Matrix(x, ints(self.patch), ints(self.in_rows)), dy,
                 Matrix(dweight, ints(self.out_rows), ints(self.counting)))
        if dx != NULL:
            memset(dx, 0, samples * self.inputs * sizeof(float))
            multiply(rows, self.depth, self.width, Matrix(dy, ints(self.out_rows), ints(self.counting)), transposed,
                     Matrix(dx, ints(self.in_rows), ints(self.patch)))


def forward(list layers, list params, cnp.ndarray x):
    """Every layer's input, then the last one's output. `params` is weight, bias, weight, bias and so on."""
    cdef Layer layer = layers[0]
    cdef Py_ssize_t i, start = 0, count = x.shape[0], chunk = layer.chunk
    cdef list values = [x]
    for layer in layers:
        values.append(empty(count, layer.places * layer.width))
    while start < count:  # a chunk goes through every layer while it is in the cache
        for i in range(len(layers)):
            layer = layers[i]
            layer.forward(floats(values[i]) + start * layer.inputs, floats(params[2 * i]), floats(params[2 * i + 1]),
                          floats(values[i + 1]) + start * layer.places * layer.width, min(chunk, count - start))
        start += chunk
    return values


def backward(list layers, list params, list values, cnp.ndarray grad, bint to_input):
    """The gradients of the input (if asked for) and of `params`, from that of the output, which it overwrites."""
    cdef Layer layer = layers[0]
    cdef Py_ssize_t i, start = 0, count = grad.shape[0], chunk = layer.chunk
    cdef float* dy
    cdef float* dx
    cdef list grads = [np.zeros_like(param) for param in params], transposed = [], spare = []
    for i, layer in enumerate(layers):
        transposed.append(np.ascontiguousarray(params[2 * i].T) if i or to_input else grad)
        spare.append(empty(chunk if i else count * to_input, layer.inputs))
    while start < count:
        dy = floats(grad) + start * grad.shape[1]
        for i in reversed(range(len(layers))):
            layer = layers[i]
            dx = floats(spare[i]) if i else floats(spare[0]) + start * layer.inputs if to_input else NULL
            layer.backward(floats(values[i]) + start * layer.inputs,
                           floats(values[i + 1]) + start * layer.places * layer.width, dy, floats(grads[2 * i]),
                           floats(grads[2 * i + 1]), floats(transposed[i]), dx, min(chunk, count - start))
            dy = dx
        start += chunk
    return spare[0] if to_input else None, grads


def standardise(cnp.ndarray x, cnp.ndarray mean, cnp.ndarray scale, float limit):
    """(x - mean) · scale, within ±limit, as [rows, size] float32."""
    cdef cnp.ndarray y = empty(x.shape[0], cnp.PyArray_SIZE(mean))
    if cnp.PyArray_SIZE(x) != cnp.PyArray_SIZE(y):
        raise ValueError(f"expected rows of {y.shape[1]} values, got shape {np.shape(x)}")
    if cnp.PyArray_TYPE(x) == cnp.NPY_UINT8:
        x = cnp.PyArray_GETCONTIGUOUS(x)
        standardise_uint8_t(<uint8_t*>x.data, floats(mean), floats(scale), floats(y), y.shape[0], y.shape[1], limit)
    else:
        x = cnp.PyArray_FROM_OTF(x, cnp.NPY_FLOAT32, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)
        standardise_float(floats(x), floats(mean), floats(scale), floats(y), y.shape[0], y.shape[1], limit)
    return y


def sample_categorical(cnp.ndarray logits, cnp.ndarray uniform):
    """One index for each row of float32 logits, drawn with a float64 from [0, 1), and its log-probability."""
    cdef Py_ssize_t i, j, chosen, n = logits.shape[1]
    cdef cnp.ndarray actions = cnp.PyArray_EMPTY(1, logits.shape, cnp.NPY_INT64, 0)
    cdef cnp.ndarray log_probs = cnp.PyArray_EMPTY(1, logits.shape, cnp.NPY_FLOAT32, 0)
    cdef double top, total, left, weight
    cdef float* row
    for i in range(logits.shape[0]):
        row, top, total, chosen = floats(logits) + i * n, -INFINITY, 0, 0
        for j in range(n):
            top = max(top, row[j])
        for j in range(n):
            total += exp(row[j] - top)
        left = (<double*>uniform.data)[i] * total
        for j in range(n):
            weight = exp(row[j] - top)
            if weight > 0:  # so that rounding can never choose a masked action
                chosen, left = j, left - weight
                if left < 0:
                    break
        (<int64_t*>actions.data)[i] = chosen
        floats(log_probs)[i] = row[chosen] - top - log(total)
    return actions, log_probs
