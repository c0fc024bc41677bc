cimport numpy as cnp

cdef class Column:
    cdef readonly cnp.ndarray array
    cdef readonly str name
    cdef Py_ssize_t row_bytes
    cdef int ndim, typenum
    cdef cnp.npy_intp* dims

    cdef inline char* at(self, Py_ssize_t row) noexcept:
        return self.array.data + row * self.row_bytes

    cdef int write(self, Py_ssize_t row, object value) except -1
    cdef cnp.ndarray read(self, Py_ssize_t row)
