"""The ring's indices, waits and copies. Each lane has one producer, so no index has two writers."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy
from posix.unistd cimport getpid

from asyncrl.core.shared._ccolumn cimport Column
from asyncrl.core.shared._csync cimport claim, deadline_of, wait_one_tick
from asyncrl.core.native cimport *

from asyncrl.core.checks import WorkerError, same_keys
from asyncrl.core.host import alive
from asyncrl.core.processes.workers import raise_failures

cnp.import_array()

cdef struct Header:
    Bell news  # rung after every commit and every finish
    int64_t consumer  # a pid, or 0 before the first read
    int64_t creator
    int64_t closed
    int64_t padding[5]

cdef struct Lane:
    Bell room  # rung after every release
    int64_t read  # the consumer's cache line
    int64_t padding[7]
    int64_t written  # the producer's cache line
    int64_t producer
    int64_t finished
    int64_t more_padding[5]


def control_bytes(producers):
    return sizeof(Header) + sizeof(Lane) * producers


@cython.final
cdef class Guard:
    """Keeps a second thread, or a nested call, out of one end of a lane. The GIL makes `enter` atomic."""

    cdef int64_t holder  # a pid, so that a child forked in the middle of a call finds it free
    cdef str refusal

    def __init__(self, str refusal):
        self.refusal = refusal

    cdef inline int enter(self, int64_t pid) except -1:
        if self.holder == pid:
            raise RuntimeError(self.refusal)
        self.holder = pid
        return 0

    def __enter__(self):
        self.enter(getpid())

    def __exit__(self, *error):
        self.holder = 0


@cython.final
cdef class Lanes:
    """One process's view of a ring. A row is `lane * slots + slot` in every column.

    `put` and `get` take their own guard. The caller holds it around the other calls that move an index.
    """

    cdef cnp.ndarray control
    cdef Header* header
    cdef Lane* lanes
    cdef readonly dict columns
    cdef readonly list writing
    cdef readonly Guard reading
    cdef bint closed
    cdef int64_t slots, count, turn
    cdef double spin

    def __init__(self, cnp.ndarray control, dict columns, int64_t slots, int64_t count, double spin):
        self.control = control
        self.columns = columns
        self.slots = slots
        self.count = count
        self.spin = spin
        self.writing = [
            Guard(
                f"lane {index} is being written by another thread, or in an open `with writer.reserve()` block; "
                "give each thread a lane of its own, and leave the block before writing again"
            )
            for index in range(count)
        ]
        self.reading = Guard(
            "the ring is being read by another thread, or in an open `with ring.read()` block; "
            "read from one thread at a time, and leave the block before reading again"
        )
        self.header = <Header*>control.data
        self.lanes = <Lane*>(self.header + 1)
        compare_swap(&self.header.creator, 0, getpid())

    cdef check_open(self):
        if self.closed:
            raise ValueError("this Ring is closed")

    # The producer's side.

    cpdef int own(self, int64_t index, int64_t pid, int64_t handed_by) except -1:
        cdef int64_t other = claim(&self.lanes[index].producer, pid, handed_by)
        if other:
            raise RuntimeError(f"lane {index} belongs to process {other}; give each producer a lane of its own")
        return 0

    cpdef int64_t reserve(self, int64_t index, timeout) except -1:
        cdef Lane* lane = self.lanes + index
        cdef double deadline = deadline_of(timeout)
        cdef uint32_t rung
        if lane.finished:
            raise ValueError(f"lane {index} is finished")
        while True:
            rung = bell_count(&lane.room)
            # Acquire: the consumer has finished with the slot before we overwrite it.
            if lane.written - load_acquire(&lane.read) < self.slots:
                return index * self.slots + lane.written % self.slots
            if not wait_one_tick(&lane.room, rung + 1, self.spin, deadline):
                self.check_open()
                raise_failures()
                if self.header.closed or not alive(self.header.consumer or self.header.creator):
                    raise BrokenPipeError(f"lane {index} is full and the ring's consumer has gone")
                if now() >= deadline:
                    raise TimeoutError(f"lane {index} stayed full for {timeout} s")

    cpdef void commit(self, int64_t index) noexcept:
        # Release: a consumer that sees the new index also sees the slot's bytes.
        store_release(&self.lanes[index].written, self.lanes[index].written + 1)
        bell_ring(&self.header.news, 1)

    cpdef int fill(self, int64_t row, record) except -1:
        if len(record) != len(self.columns):
            same_keys(record, self.columns)
        for name, column in self.columns.items():
            if name not in record:
                same_keys(record, self.columns)
            (<Column>column).write(row, record[name])
        return 0

    def put(self, int64_t index, int64_t handed_by, record, timeout):
        cdef int64_t pid = getpid()
        cdef Guard guard = self.writing[index]
        guard.enter(pid)
        try:
            self.own(index, pid, handed_by)
            self.fill(self.reserve(index, timeout), record)
            self.commit(index)
        finally:
            guard.holder = 0

    cpdef void finish(self, int64_t index) noexcept:
        store_release(&self.lanes[index].finished, 1)
        bell_ring(&self.header.news, 1)

    # The consumer's side.

    cdef int own_reading(self) except -1:
        cdef int64_t other = claim(&self.header.consumer, self.reading.holder, 0)
        if other:
            raise RuntimeError(f"a ring has one consumer, and process {other} reads this one")
        return 0

    cpdef int64_t peek(self, timeout) except -1:
        """Waits for the next record and returns its row. The lanes take turns, so that none starves."""
        self.own_reading()
        return self.peek_until(deadline_of(timeout), timeout)

    cdef int64_t peek_until(self, double deadline, timeout) except -1:
        cdef int64_t finished, index, offset
        cdef uint32_t rung
        cdef Lane* lane
        while True:
            rung = bell_count(&self.header.news)
            finished = 0
            for offset in range(self.count):
                index = (self.turn + offset) % self.count
                lane = self.lanes + index
                finished += load_acquire(&lane.finished)  # first, so that a last record is never missed
                if load_acquire(&lane.written) > lane.read:
                    self.turn = index + 1
                    return index * self.slots + lane.read % self.slots
            if finished == self.count:
                raise EOFError("every lane is finished and drained")
            if not wait_one_tick(&self.header.news, rung + 1, self.spin, deadline):
                self.check_open()
                self.check_producers()
                if now() >= deadline:
                    raise TimeoutError(f"no record came within {timeout} s")

    cdef check_producers(self):
        cdef int64_t index
        cdef Lane* lane
        raise_failures()
        for index in range(self.count):
            lane = self.lanes + index
            if lane.producer and not alive(lane.producer) and not lane.finished and lane.written == lane.read:
                self.finish(index)  # reported once; the other lanes go on
                raise_failures(0.5)  # If it was one of the Workers, its own error says more.
                raise WorkerError(f"producer {index} (process {lane.producer}) ended without finish()")

    def reopen(self, int64_t index):
        store_release(&self.lanes[index].finished, 0)

    cpdef void release(self, int64_t row) noexcept:
        cdef Lane* lane = self.lanes + row // self.slots
        store_release(&lane.read, lane.read + 1)
        bell_ring(&lane.room, 1)

    def get(self, timeout):
        cdef int64_t row
        self.reading.enter(getpid())
        try:
            row = self.peek(timeout)
            record = {name: (<Column>column).read(row) for name, column in self.columns.items()}
            self.release(row)
            return record
        finally:
            self.reading.holder = 0

    def get_into(self, list batch, cnp.ndarray filled, int64_t size, timeout):
        """Fills one contiguous array for each column. `filled` counts the rows, whatever is raised."""
        cdef int64_t* count = <int64_t*>filled.data
        cdef double deadline = deadline_of(timeout)
        cdef int64_t row
        cdef Column column
        cdef cnp.ndarray array
        self.own_reading()
        while count[0] < size:
            row = self.peek_until(deadline, timeout)
            for column, array in zip(self.columns.values(), batch):
                memcpy(array.data + count[0] * column.row_bytes, column.at(row), column.row_bytes)
            self.release(row)
            count[0] += 1

    def close(self):
        self.closed = True
        if self.header.consumer == getpid():
            self.header.closed = 1
