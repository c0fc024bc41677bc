"""Checked copies between Python values and the rows of a shared array."""

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

import numpy as np

from asyncrl.core.checks import conform

cnp.import_array()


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
        if type(value) is np.ndarray:
            source = value
            if (
                cnp.PyArray_TYPE(source) == self.typenum
                and cnp.PyArray_ISCARRAY_RO(source)
                and source.ndim == self.ndim
                and (self.ndim == 0 or memcmp(source.shape, self.dims, self.ndim * sizeof(cnp.npy_intp)) == 0)
            ):
                memcpy(self.at(row), source.data, self.row_bytes)
                return 0
        elif self.ndim == 0:
            if type(value) is int and self.typenum == cnp.NPY_INT64:
                (<int64_t*>self.at(row))[0] = value
                return 0
            if type(value) is float and self.typenum == cnp.NPY_FLOAT32:
                (<float*>self.at(row))[0] = value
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
