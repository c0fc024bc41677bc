"""The replay memory's rows, and sampling from them while they are written.

Each stream is a circle of rows. A row holds one frame, and the action and reward that followed it, if any: the
last observation of a sequence and the older frames of its first one take rows of their own. A reader copies first
and then checks that the writer has not come round, as in a seqlock.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, powf
from libc.string cimport memcmp, memcpy
from posix.unistd cimport getpid

from asyncrl.core.shared._csync cimport claim
from asyncrl.core.native cimport *

import numpy as np

cnp.import_array()

cdef extern from "asyncrl/core/shared/tree.h" nogil:
    enum: FAN
    void tree_propagate(int64_t**, int, int64_t, int64_t)
    int64_t tree_set(int64_t**, int, int64_t, int64_t)
    void tree_find(int64_t**, int, int64_t*, int64_t*, int64_t)
    void touch(void*)

cdef enum:
    FRAME_ONLY, CONTINUES, TERMINATES  # what a row is
    MAX_DEPTH = 10

# A priority is stored in units of 2^-20, up to 2^14. With at most 2^28 rows, the total fits in 63 bits.
cdef double UNIT = 2.0 ** 20, LARGEST = 2.0 ** 34
MAX_ROWS = 1 << 28

cdef struct Stream:
    int64_t claimed  # rows written or being written; the newest is the present observation
    int64_t shown  # rows before this one have been offered for sampling
    int64_t open  # the next transition may continue the newest row's sequence
    int64_t writer  # the pid of the process that is inside `add`, or 0
    int64_t size
    int64_t last_writer
    int64_t padding[2]

# A row is a Step, the action and the frame. They lie together so that a small row costs one cache miss.
cdef struct Step:
    float reward
    int kind


def row_words(action_bytes, frame_bytes):
    return (sizeof(Step) + action_bytes + frame_bytes + 7) // 8


def level_sizes(rows):
    """Each level has room for every child of the one above, so a search that races a writer stays in bounds."""
    sizes = [FAN, 1]
    while sizes[0] < rows:
        sizes.insert(0, sizes[0] * FAN)
    return sizes


def weigh(cnp.ndarray weights, float beta):
    """Turns float32 priorities into importance weights, the largest being 1."""
    cdef float* weight = <float*>weights.data
    cdef float least = INFINITY
    cdef Py_ssize_t i
    for i in range(weights.shape[0]):
        least = min(least, weight[i])
    for i in range(weights.shape[0]):
        weight[i] = powf(least / weight[i], beta)


@cython.final
cdef class Priorities:
    """A sum tree over `rows` rows that belongs to one process. Its length is the number that can be drawn."""

    cdef list arrays
    cdef int64_t* levels[MAX_DEPTH + 1]
    cdef int depth
    cdef int64_t size, top

    def __init__(self, int64_t rows):
        self.arrays = [np.zeros(size, np.int64) for size in level_sizes(rows)]
        self.depth = len(self.arrays) - 1
        self.top = <int64_t>UNIT
        for level, array in enumerate(self.arrays):
            self.levels[level] = <int64_t*>at(array, 0)

    def __len__(self):
        return self.size

    cdef void put(self, int64_t row, int64_t value) noexcept:
        self.size += (value > 0) - (tree_set(self.levels, self.depth, row, value) > 0)
        self.top = max(self.top, value)

    def offer(self, rows):
        """Gives the rows the highest priority so far."""
        for row in rows.tolist():
            self.put(row, self.top)

    def withdraw(self, rows):
        for row in rows.tolist():
            self.put(row, 0)

    def set(self, rows, priorities):
        for row, priority in zip(rows.tolist(), priorities.tolist()):
            self.put(row, <int64_t>max(1.0, min(LARGEST, UNIT * <double>priority)))

    def total(self):
        return self.levels[self.depth][0] / UNIT

    def get(self, rows):
        return self.arrays[0][rows] / UNIT

    def draw(self, uniform, float beta):
        """Returns a row for each number from 0 up to 1, in proportion to the priorities, and its importance weight."""
        cdef int64_t total = self.levels[self.depth][0]
        if not total:
            raise ValueError("the replay memory has no transition to draw")
        cdef cnp.ndarray mass = np.minimum((uniform * total).astype(np.int64), total - 1)
        cdef cnp.ndarray rows = np.empty_like(mass)
        tree_find(self.levels, self.depth, <int64_t*>mass.data, <int64_t*>rows.data, len(mass))
        weights = self.arrays[0][rows].astype(np.float32)
        weigh(weights, beta)
        return rows, weights


cdef inline char* at(cnp.ndarray array, int64_t row) noexcept:
    return array.data + row * array.strides[0]


@cython.final
cdef class Rows:
    cdef dict arrays
    cdef cnp.ndarray rows
    cdef Stream* streams
    cdef int64_t* top_priority
    cdef int64_t* levels[MAX_DEPTH + 1]
    cdef int64_t count, length, frame_bytes, action_bytes
    cdef int depth, stack, horizon
    cdef double gamma, alpha

    def __init__(self, dict arrays, int64_t action_bytes, int64_t frame_bytes, int depth, int stack, int horizon,
                 double gamma, double alpha):
        self.arrays, self.rows, self.action_bytes, self.frame_bytes = arrays, arrays["rows"], action_bytes, frame_bytes
        self.depth, self.stack, self.horizon, self.gamma, self.alpha = depth, stack, horizon, gamma, alpha
        self.streams = <Stream*>at(arrays["streams"], 0)
        self.top_priority = <int64_t*>at(arrays["top_priority"], 0)
        for level in range(depth + 1):
            self.levels[level] = <int64_t*>at(arrays["level", level], 0)
        self.count = len(arrays["streams"])
        self.length = len(self.rows) // self.count

    cdef inline int64_t row(self, int64_t stream, int64_t position) noexcept:
        return stream * self.length + position % self.length

    cdef inline Step* step(self, int64_t row) noexcept:
        return <Step*>at(self.rows, row)

    cdef inline char* action(self, int64_t row) noexcept:
        return at(self.rows, row) + sizeof(Step)

    cdef inline char* frame(self, int64_t row) noexcept:
        return self.action(row) + self.action_bytes

    # The writer's side.

    def add(self, cnp.ndarray ids, cnp.ndarray obs, cnp.ndarray actions, cnp.ndarray rewards, cnp.ndarray next_obs,
            cnp.ndarray terminated, cnp.ndarray truncated):
        """Holds the GIL while a stream is half written, so threads need no lock."""
        cdef int64_t pid = getpid()
        cdef int64_t i, index, other, older = (self.stack - 1) * self.frame_bytes
        cdef Stream* stream
        for i in range(ids.shape[0]):
            if not terminated.data[i] and memcmp(at(obs, i) + self.frame_bytes, at(next_obs, i), older):
                raise ValueError(f"with stack={self.stack}, next_obs[:-1] must equal obs[1:]; in row {i} it does not")
        for i in range(ids.shape[0]):
            index = (<int64_t*>ids.data)[i]
            stream = self.streams + index
            other = claim(&stream.writer, pid, 0)
            if other:
                raise RuntimeError(f"process {other} is writing stream {index}; give each writer streams of its own")
            stream.last_writer = stream.writer
            if not (stream.open and self.continues(index, at(obs, i))):
                self.begin(index, at(obs, i))
            stream.open = False  # if this process dies here, the next writer starts afresh
            self.extend(index, at(actions, i), (<float*>rewards.data)[i], terminated.data[i], at(next_obs, i) + older)
            if terminated.data[i] or truncated.data[i]:
                self.show(index, stream.claimed)
            else:
                self.show(index, stream.claimed - self.horizon)
                stream.open = True
            store_release(&stream.writer, 0)

    cdef bint continues(self, int64_t index, char* obs) noexcept:
        cdef int64_t k, oldest = self.streams[index].claimed - self.stack
        for k in range(self.stack):
            if memcmp(self.frame(self.row(index, oldest + k)), obs + k * self.frame_bytes, self.frame_bytes):
                return False
        return True

    cdef void begin(self, int64_t index, char* obs) noexcept:
        cdef int64_t k
        self.show(index, self.streams[index].claimed)
        for k in range(self.stack):
            self.append(index, obs + k * self.frame_bytes)

    cdef void extend(self, int64_t index, char* action, float reward, bint terminated, char* frame) noexcept:
        cdef int64_t row = self.row(index, self.streams[index].claimed - 1)
        self.append(index, frame)
        memcpy(self.action(row), action, self.action_bytes)
        self.step(row).reward = reward
        full_fence()
        self.step(row).kind = TERMINATES if terminated else CONTINUES

    cdef void append(self, int64_t index, char* frame) noexcept:
        cdef Stream* stream = self.streams + index
        cdef int64_t row = self.row(index, stream.claimed)
        # The oldest frame is about to go, and with it the last transition whose stack needs it.
        if stream.claimed + self.stack > self.length:
            stream.size -= tree_set(self.levels, self.depth, self.row(index, stream.claimed + self.stack - 1), 0) != 0
        self.step(row).kind = FRAME_ONLY
        store_release(&stream.claimed, stream.claimed + 1)
        full_fence()  # a reader that sees any of the new bytes also sees the claim
        memcpy(self.frame(row), frame, self.frame_bytes)

    cdef void show(self, int64_t index, int64_t end) noexcept:
        """Gives the transitions before `end`, whose n-step returns are now complete, the highest priority so far."""
        cdef Stream* stream = self.streams + index
        cdef int64_t row, priority = max(self.top_priority[0], <int64_t>UNIT)
        while stream.shown < end:
            row = self.row(index, stream.shown)
            store_release(&stream.shown, stream.shown + 1)
            if self.step(row).kind != FRAME_ONLY:
                stream.size += tree_set(self.levels, self.depth, row, priority) == 0

    # The readers' side.

    def draw(self, cnp.ndarray uniform, cnp.ndarray wanted, dict batch):
        """Tries to fill the batch's rows in `wanted`, and returns those that lost a race with a writer."""
        cdef int64_t i, missed = 0, count = wanted.shape[0], total = load_acquire(self.levels[self.depth])
        cdef cnp.ndarray scratch = np.empty((2, count), np.int64)
        cdef int64_t* mass = <int64_t*>at(scratch, 0)
        cdef int64_t* found = <int64_t*>at(scratch, 1)
        cdef int64_t* places = <int64_t*>wanted.data
        cdef cnp.ndarray obs = batch["obs"], action = batch["action"], next_obs = batch["next_obs"]
        cdef float* reward = <float*>at(batch["reward"], 0)
        cdef float* discount = <float*>at(batch["discount"], 0)
        cdef float* weight = <float*>at(batch["weight"], 0)
        cdef int64_t* name = <int64_t*>at(batch["index"], 0)
        cdef int64_t place, row, first, index, position, priority, rows = self.count * self.length
        for i in range(count):
            mass[i] = <int64_t>((<double*>uniform.data)[i] * total)
        tree_find(self.levels, self.depth, mass, found, count)
        for i in range(count):
            found[i] = min(found[i], rows - 1)
            touch(self.step(found[i]))
            touch(self.frame(min(found[i] + self.horizon, rows - 1)))
        for i in range(count):
            place, row, index = places[i], found[i], found[i] // self.length
            first = index * self.length
            position = load_acquire(&self.streams[index].claimed) - 1
            position -= (position + self.length - (row - first)) % self.length
            priority = load_acquire(self.levels[0] + row)
            if priority and 0 <= position < load_acquire(&self.streams[index].shown):
                memcpy(at(action, place), self.action(row), self.action_bytes)
                self.copy_obs(first, row, at(obs, place))
                self.copy_obs(first, self.look_ahead(first, row, reward + place, discount + place), at(next_obs, place))
                read_fence()
                if self.step(row).kind != FRAME_ONLY and self.is_whole(index, position):
                    weight[place], name[place] = priority, position * self.count + index
                    continue
            places[missed] = place
            missed += 1
        return wanted[:missed]

    cdef inline bint is_whole(self, int64_t index, int64_t position) noexcept:
        return position - self.stack + 1 >= load_acquire(&self.streams[index].claimed) - self.length

    cdef inline int64_t look_ahead(self, int64_t first, int64_t row, float* reward, float* discount) noexcept:
        """Sums up to `horizon` rewards, and returns the row after them. `first` is the stream's first row."""
        cdef double total = 0, weight = 1
        cdef Step step
        for _ in range(self.horizon):
            step = self.step(row)[0]
            if step.kind == FRAME_ONLY:
                break
            total += weight * step.reward
            weight *= self.gamma if step.kind == CONTINUES else 0
            row = first if row + 1 == first + self.length else row + 1
        reward[0], discount[0] = total, weight
        return row

    cdef inline void copy_obs(self, int64_t first, int64_t row, char* to) noexcept:
        cdef int64_t k
        for k in reversed(range(self.stack)):
            memcpy(to + k * self.frame_bytes, self.frame(row), self.frame_bytes)
            row = row + self.length - 1 if row == first else row - 1

    def update(self, cnp.ndarray names, cnp.ndarray priorities):
        cdef int64_t i, old, new, count = names.shape[0]
        cdef int64_t* name = <int64_t*>names.data
        cdef double* priority = <double*>priorities.data
        cdef cnp.ndarray scratch = np.empty(count, np.int64)
        cdef int64_t* rows = <int64_t*>scratch.data
        for i in range(count):
            if not (name[i] >= 0 and 0 <= priority[i] < INFINITY):
                raise ValueError("priorities must be finite and at least 0, and index must come from sample()")
            rows[i] = self.row(name[i] % self.count, name[i] // self.count)
        for i in range(count):
            touch(self.levels[0] + rows[i])
            touch(self.levels[1] + rows[i] // FAN)
        for i in range(count):
            new = <int64_t>max(1.0, min(LARGEST, UNIT * powf(priority[i], self.alpha)))
            old = load_acquire(self.levels[0] + rows[i])
            if old and self.is_whole(name[i] % self.count, name[i] // self.count):
                if compare_swap(self.levels[0] + rows[i], old, new):
                    tree_propagate(self.levels, self.depth, rows[i], new - old)
                    if new > self.top_priority[0]:
                        self.top_priority[0] = new
