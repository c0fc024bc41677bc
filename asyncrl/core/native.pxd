from libc.stdint cimport int64_t, uint32_t

cdef extern from "asyncrl/core/native.h" nogil:
    int64_t load_acquire(int64_t*)
    void store_release(int64_t*, int64_t)
    int64_t fetch_add(int64_t*, int64_t)
    bint compare_swap(int64_t*, int64_t expected, int64_t value)
    void full_fence()
    void read_fence()
    double now()

    ctypedef struct Bell:
        pass

    uint32_t bell_count(Bell*)
    bint bell_reached(Bell*, uint32_t target)
    void bell_ring(Bell*, uint32_t times)
    bint bell_wait(Bell*, uint32_t target, double spin, double timeout)
