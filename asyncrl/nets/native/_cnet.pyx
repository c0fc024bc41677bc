"""Forward and backward passes of a stack of convolutions, dense layers and LayerNorms.

Callers pass contiguous arrays.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from asyncrl.nets.native.matrix cimport Matrix, most_lanes, multiply, transpose

import numpy as np

cnp.import_array()

cdef extern from "asyncrl/nets/native/net.h" nogil:
    void fill_rows(float*, float*, size_t, size_t)
    void add_dot_products(float*, float*, float*, size_t, size_t, size_t)
    void activate(float*, size_t, int)
    void deactivate(float*, float*, float*, size_t, size_t, int)
    void layer_norm(float*, float*, float*, float*, size_t, size_t, float)
    void layer_norm_backward(float*, float*, float*, float*, float*, size_t, size_t, float)
    void standardise_uint8_t(uint8_t*, float*, float*, float*, size_t, size_t, float)
    void standardise_float(float*, float*, float*, float*, size_t, size_t, float)
    void standardise_double(double*, double*, double*, float*, size_t, size_t, float)
    void moments_uint8_t(uint8_t*, double*, double*, size_t, size_t)
    void moments_double(double*, double*, double*, size_t, size_t)
    void moments_float(float*, double*, double*, size_t, size_t)

cdef enum:
    CHUNK_ROWS = 1536  # of a product: few enough to stay in the cache from one pass to the next


cdef inline float* floats(cnp.ndarray array) noexcept nogil:
    return <float*>array.data


cdef inline bint is_floats(cnp.ndarray array) noexcept:
    return cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32 and cnp.PyArray_ISCARRAY_RO(array)


cdef inline bint is_doubles(cnp.ndarray array) noexcept:
    return cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64 and cnp.PyArray_ISCARRAY_RO(array)


cdef inline int32_t* ints(cnp.ndarray array) noexcept nogil:
    return <int32_t*>array.data


cdef cnp.ndarray empty(cnp.npy_intp rows, cnp.npy_intp columns):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT32, 0)


cdef cnp.ndarray zeros(cnp.npy_intp size):
    return cnp.PyArray_ZEROS(1, &size, cnp.NPY_FLOAT32, 0)


cdef check_gradients(cnp.ndarray weight, cnp.ndarray dweight, cnp.ndarray dbias):
    if not (is_floats(dweight) and is_floats(dbias) and cnp.PyArray_SAMESHAPE(dweight, weight)):
        raise ValueError("a weight's gradient must be float32, and lie in memory as the weight does")


cdef inline Matrix transposed(Matrix a) noexcept nogil:
    return Matrix(a.data, a.columns, a.rows)


cdef class Layer:
    """Output (place, j) of a sample is the sum over k of input[places[place] + patch[k]] · weight[k, j].

    A dense layer has one place. The tables cover `chunk` samples, which is as many as a product takes at once.
    """

    cdef cnp.ndarray in_rows, patch, out_rows, counting
    cdef Py_ssize_t inputs, places, depth, width, chunk
    cdef readonly int activation
    cdef bint is_narrow  # It has too few outputs to fill a vector, so its vectors lie along its inputs instead.

    def __init__(self, Py_ssize_t inputs, places, patch, Py_ssize_t width, int activation):
        self.inputs = inputs
        self.places = len(places)
        self.depth = len(patch)
        self.width = width
        self.activation = activation
        self.is_narrow = width <= 4 and inputs % 16 == 0 and np.array_equal(patch, np.arange(inputs))
        self.chunk = max(1, min(CHUNK_ROWS // self.places, (1 << 30) // inputs))  # offsets have 32 bits
        self.in_rows = (np.arange(self.chunk)[:, None] * inputs + places).astype(np.int32)
        self.patch = np.asarray(patch, np.int32)
        self.out_rows = np.arange(max(self.chunk * self.places, self.depth), dtype=np.int32) * np.int32(width)
        self.counting = np.arange(width, dtype=np.int32)

    cdef Matrix patches(self, cnp.ndarray x, Py_ssize_t sample) noexcept nogil:
        return Matrix(floats(x) + sample * self.inputs, ints(self.in_rows), ints(self.patch))

    cdef Matrix outputs(self, cnp.ndarray y, Py_ssize_t sample) noexcept nogil:
        return Matrix(floats(y) + sample * self.places * self.width, ints(self.out_rows), ints(self.counting))

    cdef cnp.ndarray forward(self, cnp.ndarray x, cnp.ndarray weight, cnp.ndarray bias):
        cdef cnp.ndarray y = empty(x.shape[0], self.places * self.width)
        cdef Py_ssize_t rows, start = 0, count = x.shape[0]
        cdef cnp.ndarray flipped = empty(self.width, self.depth) if self.is_narrow else None
        with nogil:
            if self.is_narrow:
                transpose(floats(weight), floats(flipped), self.depth, self.width)
            while start < count:
                rows = min(self.chunk, count - start) * self.places
                out = self.outputs(y, start)
                fill_rows(out.data, floats(bias), rows, self.width)
                if self.is_narrow:
                    add_dot_products(out.data, self.patches(x, start).data, floats(flipped), rows, self.width, self.depth)
                else:
                    multiply(rows, self.width, self.depth, self.patches(x, start), floats(weight), out)
                activate(out.data, rows * self.width, self.activation)
                start += self.chunk
        return y

    cdef cnp.ndarray backward(self, cnp.ndarray x, cnp.ndarray weight, cnp.ndarray y, cnp.ndarray dy, bint to_input,
                              cnp.ndarray dweight, cnp.ndarray dbias):
        cdef Py_ssize_t samples, rows, start = 0, count = x.shape[0]
        cdef cnp.ndarray dx = empty(count * to_input, self.inputs), flipped = empty(self.width * to_input, self.depth)
        cdef bint to_weights = dweight is not None
        if to_weights:
            check_gradients(weight, dweight, dbias)
        else:
            dbias = zeros(self.width)
        with nogil:
            if to_input:
                transpose(floats(weight), floats(flipped), self.depth, self.width)
            while start < count:
                samples = min(self.chunk, count - start)
                rows = samples * self.places
                grad = self.outputs(dy, start)
                seen = self.patches(x, start)
                deactivate(grad.data, self.outputs(y, start).data, floats(dbias), rows, self.width, self.activation)
                if to_weights and self.is_narrow:
                    multiply(self.width, self.depth, rows, transposed(grad), seen.data,
                             transposed(self.outputs(dweight, 0)))
                elif to_weights:
                    multiply(self.depth, self.width, rows, transposed(seen), grad.data, self.outputs(dweight, 0))
                if to_input:
                    memset(self.patches(dx, start).data, 0, samples * self.inputs * sizeof(float))
                    multiply(rows, self.depth, self.width, grad, floats(flipped), self.patches(dx, start))
                start += samples
        return dx


cdef class Norm(Layer):
    """This is a LayerNorm over each run of `width` values. If it learns nothing, its weight and bias are None."""

    cdef float eps
    cdef cnp.ndarray ones

    def __init__(self, Py_ssize_t width, float eps, int activation):
        self.width = width
        self.eps = eps
        self.activation = activation
        self.ones = np.ones(width, np.float32)

    cdef cnp.ndarray forward(self, cnp.ndarray x, cnp.ndarray weight, cnp.ndarray bias):
        cdef Py_ssize_t size = cnp.PyArray_SIZE(x)
        cdef cnp.ndarray y = empty(x.shape[0], size // max(x.shape[0], 1))
        if weight is None:
            weight, bias = self.ones, zeros(self.width)
        with nogil:
            layer_norm(floats(x), floats(weight), floats(bias), floats(y), size // self.width, self.width, self.eps)
            activate(floats(y), size, self.activation)
        return y

    cdef cnp.ndarray backward(self, cnp.ndarray x, cnp.ndarray weight, cnp.ndarray y, cnp.ndarray dy, bint to_input,
                              cnp.ndarray dweight, cnp.ndarray dbias):
        cdef Py_ssize_t rows = cnp.PyArray_SIZE(x) // self.width
        cdef cnp.ndarray dx = empty(y.shape[0], y.shape[1])
        if dweight is None:
            dweight, dbias = zeros(self.width), zeros(self.width)
        else:
            check_gradients(weight, dweight, dbias)
        if weight is None:
            weight = self.ones
        with nogil:
            deactivate(floats(dy), floats(y), floats(dbias), rows, self.width, self.activation)
            layer_norm_backward(floats(x), floats(weight), floats(dy), floats(dx), floats(dweight), rows, self.width,
                                self.eps)
        return dx


def limit_lanes(int lanes):
    global most_lanes
    most_lanes = lanes


def forward(list layers, list params, cnp.ndarray x):
    """Returns every layer's input, then the last one's output. `params` is weight, bias, weight, bias and so on."""
    cdef list values = [x]
    for i in range(len(layers)):
        values.append((<Layer>layers[i]).forward(values[i], params[2 * i], params[2 * i + 1]))
    return values


def backward(list layers, list params, bint to_input, list grads, list values, grad):
    """Adds to `grads`, which match `params` or are None. Returns the input's gradient, which is empty unless asked for.

    It overwrites `grad`.
    """
    for i in reversed(range(len(layers))):
        dweight, dbias = (None, None) if grads is None else grads[2 * i : 2 * i + 2]
        grad = (<Layer>layers[i]).backward(values[i], params[2 * i], values[i + 1], grad, i or to_input, dweight, dbias)
    return grad


def standardise(cnp.ndarray x, cnp.ndarray mean, cnp.ndarray scale, float limit):
    """Returns (x - mean) · scale, within ±limit, as [rows, size] float32."""
    cdef cnp.ndarray y = empty(cnp.PyArray_SIZE(x) // cnp.PyArray_SIZE(mean), cnp.PyArray_SIZE(mean))
    cdef bint precise = is_doubles(mean) and is_doubles(scale)
    if not ((precise or is_floats(mean) and is_floats(scale)) and cnp.PyArray_SAMESHAPE(mean, scale)):
        raise ValueError("a normaliser's shift and scale must be contiguous, and of one shape and dtype")
    if cnp.PyArray_SIZE(x) != cnp.PyArray_SIZE(y):
        raise ValueError(f"expected rows of {y.shape[1]} values, got shape {np.shape(x)}")
    if precise:
        x = cnp.PyArray_FROM_OTF(x, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)
        standardise_double(<double*>x.data, <double*>mean.data, <double*>scale.data, floats(y), y.shape[0], y.shape[1],
                           limit)
    elif cnp.PyArray_TYPE(x) == cnp.NPY_UINT8:
        x = cnp.PyArray_GETCONTIGUOUS(x)
        standardise_uint8_t(<uint8_t*>x.data, floats(mean), floats(scale), floats(y), y.shape[0], y.shape[1], limit)
    else:
        x = cnp.PyArray_FROM_OTF(x, cnp.NPY_FLOAT32, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)
        standardise_float(floats(x), floats(mean), floats(scale), floats(y), y.shape[0], y.shape[1], limit)
    return y


def moments(cnp.ndarray x):
    """Returns the count, the means and the variances of contiguous [rows, size] uint8, float32 or float64."""
    cdef cnp.ndarray out = np.zeros(1 + 2 * x.shape[1])
    cdef double* mean = <double*>out.data + 1
    mean[-1] = x.shape[0]
    if cnp.PyArray_TYPE(x) == cnp.NPY_UINT8:
        moments_uint8_t(<uint8_t*>x.data, mean, mean + x.shape[1], x.shape[0], x.shape[1])
    elif cnp.PyArray_TYPE(x) == cnp.NPY_FLOAT64:
        moments_double(<double*>x.data, mean, mean + x.shape[1], x.shape[0], x.shape[1])
    else:
        moments_float(floats(x), mean, mean + x.shape[1], x.shape[0], x.shape[1])
    return out


def merge(cnp.ndarray moments, cnp.ndarray count, cnp.ndarray mean, cnp.ndarray var):
    """Does `Normalizer.merge`, up to its refresh. Every array is float64."""
    cdef Py_ssize_t j, n = mean.shape[0]
    cdef double* new = <double*>moments.data + 1
    cdef double* means = <double*>mean.data
    cdef double* variances = <double*>var.data
    cdef double gap, total = (<double*>count.data)[0] + new[-1]
    cdef double share = new[-1] / max(total, 1.0)
    for j in range(n):
        gap = new[j] - means[j]
        variances[j] = (1 - share) * (variances[j] + share * gap * gap) + share * new[n + j]
        means[j] = new[j] if share == 1 else means[j] + share * gap
    (<double*>count.data)[0] = total


def duel(cnp.ndarray advantages, cnp.ndarray values):
    """Turn a duelling head's advantages into its Q-values, in place."""
    cdef Py_ssize_t i, j, n = advantages.shape[1]
    cdef float mean
    cdef float* row
    for i in range(advantages.shape[0]):
        row, mean = floats(advantages) + i * n, 0
        for j in range(n):
            mean += row[j]
        mean /= n
        for j in range(n):
            row[j] = row[j] - mean + floats(values)[i]
