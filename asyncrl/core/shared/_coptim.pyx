"""The optimizers' kernels, without the GIL. Every array is contiguous float32, and all have one size."""

cimport numpy as cnp

from asyncrl.core.native cimport fetch_add, int64_t

cnp.import_array()

cdef extern from "asyncrl/core/shared/optim.h" nogil:
    unsigned flush_denormals()
    void restore_denormals(unsigned)
    double sum_of_squares(float*, size_t)
    void decay_update(float*, float*, size_t, float)
    void rmsprop_update(float*, float*, float*, size_t, float, float, double, float, float)
    void adam_update(float*, float*, float*, float*, size_t, float, float, double, double, float, float)


def increment(cnp.ndarray count, int64_t by=1):
    return fetch_add(<int64_t*>count.data, by) + by


def squared_norm(cnp.ndarray grad):
    cdef double total
    cdef size_t n = cnp.PyArray_SIZE(grad)
    with nogil:
        mode = flush_denormals()
        total = sum_of_squares(<float*>grad.data, n)
        restore_denormals(mode)
    return total


def rmsprop(cnp.ndarray weight, cnp.ndarray square, cnp.ndarray grad,
            float scale, float lr, double alpha, float unbias, float eps):
    cdef size_t n = cnp.PyArray_SIZE(grad)
    with nogil:
        mode = flush_denormals()
        rmsprop_update(<float*>weight.data, <float*>square.data, <float*>grad.data, n, scale, lr, alpha, unbias, eps)
        restore_denormals(mode)


def adam(cnp.ndarray weight, cnp.ndarray mean, cnp.ndarray square, cnp.ndarray grad,
         float scale, float lr, double beta1, double beta2, float unbias, float eps):
    cdef size_t n = cnp.PyArray_SIZE(grad)
    with nogil:
        mode = flush_denormals()
        adam_update(<float*>weight.data, <float*>mean.data, <float*>square.data, <float*>grad.data, n,
                    scale, lr, beta1, beta2, unbias, eps)
        restore_denormals(mode)


def decay(cnp.ndarray weight, cnp.ndarray rate, float lr):
    decay_update(<float*>weight.data, <float*>rate.data, cnp.PyArray_SIZE(weight), lr)
