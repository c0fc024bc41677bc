cdef class Encoder:
    cdef char* data
    cdef char* own
    cdef Py_ssize_t size, room
    cdef void begin(self, char* data, Py_ssize_t room) noexcept
    cdef int raw(self, const void* source, Py_ssize_t size) except -1
    cdef int head(self, char tag, long number) except -1
    cdef int add(self, object value, int depth) except -1

cdef list decode_all(const char* at, Py_ssize_t size, object owner)
