from libc.stdint cimport int64_t, uint32_t

from asyncrl.core.native cimport Bell

cdef double deadline_of(object timeout) except? -1
cdef bint wait_one_tick(Bell* bell, uint32_t target, double spin, double deadline) except -1
cdef int64_t claim(int64_t* owner, int64_t caller, int64_t handed_by) except -1
