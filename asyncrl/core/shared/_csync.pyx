"""Waits, ownership and atomic operations on shared words, and the system calls that `os` may lack."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY

from asyncrl.core.native cimport *

import os
import tempfile

from asyncrl.core.host import alive

cnp.import_array()

cdef extern from *:
    """
    #define ADD_FLOATS(type) static void add_##type(void *to, void *from, size_t n) {                       \\
        for (type *x = to, *y = from, seen, sum; n--; x++, y++) {                                           \\
            __atomic_load(x, &seen, __ATOMIC_RELAXED);                                                      \\
            do sum = seen + *y;                                                                             \\
            while (!__atomic_compare_exchange(x, &seen, &sum, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));      \\
        } }
    #define ADD_INTEGERS(type) static void add_##type(void *to, void *from, size_t n) {                     \\
        for (type *x = to, *y = from; n--; x++, y++) __atomic_fetch_add(x, *y, __ATOMIC_RELAXED); }
    ADD_FLOATS(float) ADD_FLOATS(double) ADD_INTEGERS(uint32_t) ADD_INTEGERS(uint64_t)
    """
    void add_float(void*, void*, size_t) nogil
    void add_double(void*, void*, size_t) nogil
    void add_uint32_t(void*, void*, size_t) nogil
    void add_uint64_t(void*, void*, size_t) nogil

cdef extern from "<sys/prctl.h>":
    enum: PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG
    int prctl(int, ...)

cdef extern from *:
    """
    #ifndef SYS_memfd_create /* headers older than the kernel, as conda's compilers bring */
    #ifdef __x86_64__
    #define SYS_memfd_create 319
    #else
    #define SYS_memfd_create 279
    #endif
    #endif
    """
    enum: SYS_gettid, SYS_memfd_create
    long syscall(long, ...)

# A peer's death wakes nobody, so no sleep lasts longer than this many seconds.
cdef double TICK = 0.1


def memory_file():
    """The descriptor of an empty file that has no name. `os.memfd_create` is missing from conda's Python."""
    cdef long fd = syscall(SYS_memfd_create, <const char*>b"asyncrl", 1L)  # MFD_CLOEXEC
    if fd >= 0:
        return fd
    with tempfile.TemporaryFile() as file:  # a sandbox may refuse the call
        return os.dup(file.fileno())


def adopt_orphans():
    """Makes this process the parent of any descendant whose own parent ends."""
    prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L)


def signal_when_orphaned(long number):
    """Asks the kernel for the signal `number` when the thread that forked this process ends."""
    prctl(PR_SET_PDEATHSIG, number, 0L, 0L, 0L)


cdef double deadline_of(object timeout) except? -1:
    if timeout is None:
        return INFINITY
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0 seconds, got {timeout!r}")
    return now() + timeout


cdef bint wait_one_tick(Bell* bell, uint32_t target, double spin, double deadline) except -1:
    """Waits for the bell, for one tick at most. False tells the caller to check its peer and its deadline."""
    cdef bint reached
    with nogil:
        reached = bell_wait(bell, target, spin, max(0.0, min(TICK, deadline - now())))
    PyErr_CheckSignals()
    return reached


cdef int64_t claim(int64_t* owner, int64_t caller, int64_t handed_by) except -1:
    """Makes `caller`, a process or thread id, the owner and returns 0, or returns the id of a live owner."""
    cdef int64_t seen
    while True:
        seen = load_acquire(owner)
        if seen == caller:
            return 0
        if seen != 0 and seen != handed_by and alive(seen):
            return seen
        if compare_swap(owner, seen, caller):
            return 0


cdef class Words:
    """Atomic access to a shared int64 array, whose first 8 words are a bell."""

    cdef cnp.ndarray array
    cdef int64_t* words

    def __init__(self, cnp.ndarray array not None):
        self.array = array
        self.words = <int64_t*>array.data

    def load(self, int index):
        full_fence()
        return load_acquire(self.words + index)

    def store(self, int index, int64_t value):
        store_release(self.words + index, value)
        full_fence()

    def claim(self, int index):
        """Claims a word for this thread. Returns 0, or the id of the live thread, in any process, that holds it."""
        return claim(self.words + index, syscall(SYS_gettid), 0)

    def ring(self):
        bell_ring(<Bell*>self.words, 1)

    def arrive(self, int64_t count, double spin):
        """Rings, and waits until the bell has been rung `count` times in all. That makes it a barrier.

        Ringing is a release and reading the count an acquire, so each process sees what all wrote before they arrived.
        """
        bell_ring(<Bell*>self.words, 1)
        while not wait_one_tick(<Bell*>self.words, <uint32_t>count, spin, INFINITY):
            spin = 0

    def wait_above(self, int index, int64_t value, timeout, check):
        """Waits until a word exceeds `value`, and calls `check` at every tick. False when time runs out."""
        cdef double deadline = deadline_of(timeout)
        cdef uint32_t rung
        while True:
            rung = bell_count(<Bell*>self.words)
            if load_acquire(self.words + index) > value:
                return True
            if not wait_one_tick(<Bell*>self.words, rung + 1, 0, deadline):
                check()
                if now() >= deadline:
                    return False


def atomic_add(cnp.ndarray to not None, cnp.ndarray values not None):
    """Adds `values` to `to`, atomically for each element. Both are contiguous, with equal size and dtype."""
    cdef void (*add)(void*, void*, size_t) noexcept nogil
    cdef size_t size = cnp.PyArray_SIZE(to), width = cnp.PyArray_ITEMSIZE(to)
    if width not in (4, 8) or not (cnp.PyArray_ISFLOAT(to) or cnp.PyArray_ISINTEGER(to)):
        raise TypeError(f"add needs floats or integers of 32 or 64 bits, and this array is {to.dtype}")
    if cnp.PyArray_ISFLOAT(to):
        add = add_float if width == 4 else add_double
    else:
        add = add_uint32_t if width == 4 else add_uint64_t
    with nogil:
        add(to.data, values.data, size)
