"""The matrix product, which the layers and the LSTM share."""

from libc.stdint cimport int32_t

cdef extern from "asyncrl/nets/native/matrix.h" nogil:
    ctypedef struct Matrix:
        float* data
        const int32_t* rows
        const int32_t* columns

    int most_lanes
    void multiply(int m, int n, int depth, Matrix a, float* b, Matrix c)
    void transpose(float*, float*, size_t, size_t)
