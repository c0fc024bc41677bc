cimport numpy as cnp

from asyncrl.core._ccolumn cimport Column

cdef class ObsColumn(Column):
    cdef object leaf
    cdef int rule
    cdef long double[::1] low, high
    cdef Py_ssize_t first_invalid(self, const char* data, Py_ssize_t count) noexcept
    cdef int check(self, const char* data, Py_ssize_t count, object slots) except -1
