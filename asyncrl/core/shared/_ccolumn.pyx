"""Checked copies between Python values and the rows of a shared array."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

import numpy as np

from asyncrl.core.checks import conform

cnp.import_array()


cdef bint narrow(float* to, const double* source, Py_ssize_t count) noexcept:
    """Rounds to float32. False, with nothing written, if a value is beyond its range."""
    cdef Py_ssize_t i
    cdef bint beyond = False
    for i in range(count):
        beyond |= fabs(source[i]) > FLT_MAX
    if not beyond:
        for i in range(count):
            to[i] = <float>source[i]
    return not beyond


cdef class Column:
    """A contiguous [rows, ...] array. `name` says in errors what a row is."""

    def __init__(self, cnp.ndarray array not None, str name):
        self.array = array
        self.name = name
        self.ndim = array.ndim - 1
        self.dims = array.shape + 1
        self.typenum = cnp.PyArray_TYPE(array)
        self.row_bytes = cnp.PyArray_NBYTES(array) // array.shape[0]

    cdef int write(self, Py_ssize_t row, object value) except -1:
        cdef cnp.ndarray source
        cdef double number
        cdef int overflow
        if type(value) is np.ndarray:
            source = value
            if (
                cnp.PyArray_ISCARRAY_RO(source)
                and source.ndim == self.ndim
                and (self.ndim == 0 or memcmp(source.shape, self.dims, self.ndim * sizeof(cnp.npy_intp)) == 0)
            ):
                if cnp.PyArray_TYPE(source) == self.typenum:
                    memcpy(self.at(row), source.data, self.row_bytes)
                    return 0
                if cnp.PyArray_TYPE(source) == cnp.NPY_FLOAT64 and self.typenum == cnp.NPY_FLOAT32:
                    if narrow(<float*>self.at(row), <double*>source.data, self.row_bytes // sizeof(float)):
                        return 0
        elif self.ndim == 0:
            if type(value) is int and self.typenum == cnp.NPY_INT64:
                (<int64_t*>self.at(row))[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
                if not overflow:
                    return 0
            if isinstance(value, float) and self.typenum == cnp.NPY_FLOAT32:
                number = value
                if narrow(<float*>self.at(row), &number, 1):
                    return 0
            if type(value) is float and self.typenum == cnp.NPY_FLOAT64:
                (<double*>self.at(row))[0] = value
                return 0
        source = conform(self.name, value, (<object>self.array).shape[1:], self.array.dtype)
        memcpy(self.at(row), source.data, self.row_bytes)
        return 0

    cdef cnp.ndarray read(self, Py_ssize_t row):
        cdef cnp.ndarray copy = cnp.PyArray_EMPTY(self.ndim, self.dims, self.typenum, 0)
        memcpy(copy.data, self.at(row), self.row_bytes)
        return copy
