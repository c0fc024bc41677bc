"""The sampler's two ends: a Dispatcher in the parent orders steps, and a Stepper in each worker takes them.

Each worker has a lane: a ring of env numbers that the Dispatcher writes and the Stepper reads. Each env has a cell
for its order and its result, which belongs to the Stepper from the order until `completed` has passed it.
Observations go straight to a row of the observation ring.
"""

cimport numpy as cnp
from libc.math cimport INFINITY, isfinite
from libc.stdint cimport uint8_t
from libc.string cimport memcmp, memcpy, memset

from asyncrl.core._ccolumn cimport Column
from asyncrl.core._csync cimport nap
from asyncrl.core.native cimport *
from asyncrl.sampler._cinfo cimport Encoder, decode_all

import numpy as np

from asyncrl.core.checks import Mismatch
from asyncrl.core.child import BUSY, CALLS
from asyncrl.sampler.spaces import nest

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_ToScalar(void*, cnp.ndarray)

cpdef enum Op:
    RESET
    RESET_WITH_NO_OPTIONS  # passes options={}
    STEP  # resets instead, if the episode is over
    STEP_AND_RESET  # gymnasium's same-step mode
    ROLLOUT_RESET  # these two drop the info; an episode's end leaves a note for the collector
    ROLLOUT_STEP

cdef enum:
    MAIL = -1  # in a lane, in place of an env: read a message from the channel

EPISODE_METRICS = "asyncrl_metrics"  # a dict under this key of an episode's last info joins its return and length

cdef struct Header:
    Bell results
    int64_t ticket  # the next row of the observation ring, for orders that name none
    int64_t notes_end
    int64_t padding[6]

cdef struct Lane:
    Bell orders  # counts the entries written
    int64_t completed
    int64_t padding[7]

cdef struct Cell:
    double reward
    int64_t row, length, note_start, note_size, note_room
    double score
    uint8_t op, notify, terminated, truncated, running

CELL = np.dtype({
    "names": ["row", "length", "running"],
    "formats": ["int64", "int64", "bool"],
    "offsets": [8, 16, 60],
    "itemsize": sizeof(Cell),
})


cdef class Board:
    """One process's view of everything shared. `bounds[w]` is the first env of worker w."""

    cdef readonly dict arrays
    cdef readonly list obs, actions
    cdef object layout, notes
    cdef cnp.ndarray note_bytes
    cdef Header* header
    cdef Lane* lanes
    cdef Cell* cells
    cdef int64_t* bounds
    cdef int64_t* entries  # every lane's ring, end to end
    cdef int64_t* arrived  # by row: the env that has written it, plus one
    cdef uint8_t* action_types
    cdef int64_t rows, workers, envs

    def __init__(self, segment, notes, layout, bounds, int64_t rows):
        self.layout, self.notes, self.rows = layout, notes, rows
        self.workers, self.envs = len(bounds) - 1, bounds[-1]
        fields = {
            "control": ((sizeof(Header) + self.workers * sizeof(Lane),), np.uint8),
            "cells": ((self.envs,), CELL),
            "entries": ((self.envs + self.workers,), np.int64),
            "arrived": ((rows,), np.int64),
            "action_types": ((self.envs, len(layout.actions)), np.uint8),
        }
        for index, leaf in enumerate(layout.obs):
            fields["obs", index] = (rows, *leaf.shape), leaf.dtype
        for index, leaf in enumerate(layout.actions):  # wide enough for any dtype: an env gets the caller's own
            fields["actions", index] = (self.envs, *leaf.shape, max(8, leaf.dtype.itemsize)), np.uint8
        self.arrays = {"bounds": np.array(bounds, np.int64), **segment.arrays(fields)}
        self.obs = [Column(self.arrays["obs", i], f"its observation{leaf.label}") for i, leaf in enumerate(layout.obs)]
        self.actions = [Column(self.arrays["actions", i], leaf.label) for i, leaf in enumerate(layout.actions)]
        self.header = <Header*>self.pointer("control")
        self.lanes = <Lane*>(self.header + 1)
        self.cells = <Cell*>self.pointer("cells")
        self.bounds = <int64_t*>self.pointer("bounds")
        self.entries = <int64_t*>self.pointer("entries")
        self.arrived = <int64_t*>self.pointer("arrived")
        self.action_types = <uint8_t*>self.pointer("action_types")
        self.note_bytes = notes.bytes

    cdef char* pointer(self, name) except NULL:
        return (<cnp.ndarray>self.arrays[name]).data

    cdef inline int64_t* entry(self, int64_t worker, int64_t position) noexcept:
        """A lane holds one order for each of its envs, and one message."""
        cdef int64_t first = self.bounds[worker]
        return self.entries + first + worker + position % (self.bounds[worker + 1] - first + 1)

    cdef char* note(self, Cell* cell) except NULL:
        if cell.note_start + cell.note_room > self.note_bytes.shape[0]:
            self.note_bytes = self.notes.grow(cell.note_start + cell.note_room)
        return self.note_bytes.data + cell.note_start


cdef inline double to_reward(object value) except? -1:
    if isinstance(value, (float, int)):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise Mismatch(f"its reward must be one number, got {value!r:.80}")
    return array.item()


cdef bint all_finite(Column column, int64_t row) noexcept:
    cdef Py_ssize_t i
    cdef bint finite = True
    if column.typenum == cnp.NPY_FLOAT32:
        for i in range(column.row_bytes // 4):
            finite &= isfinite((<float*>column.at(row))[i]) != 0
    elif column.typenum == cnp.NPY_FLOAT64:
        for i in range(column.row_bytes // 8):
            finite &= isfinite((<double*>column.at(row))[i]) != 0
    return finite


cdef class Stepper:
    """The worker's end. `host` holds the envs, reads the mail and words the errors."""

    cdef Board board
    cdef object host, action_tree
    cdef list envs, steps, games, paths, spare
    cdef Encoder encoder
    cdef cnp.ndarray status
    cdef int64_t* busy
    cdef int64_t* calls
    cdef int64_t worker, first, number, position
    cdef bint strict

    def __init__(self, Board board, int64_t worker, host, bint strict):
        self.board, self.worker, self.host, self.strict = board, worker, host, strict
        self.envs, self.status, self.number = host.envs, host.status, host.first_number
        self.first = board.bounds[worker]
        self.steps = [env.step for env in self.envs]
        self.games = [env.unwrapped if hasattr(env.unwrapped, "game_goes_on") else None for env in self.envs]
        self.paths = [leaf.path for leaf in board.layout.obs]
        self.action_tree = board.layout.action_tree
        self.spare = [Column(np.empty_like(column.array[:1]), column.name) for column in board.obs]
        self.encoder = Encoder()
        self.busy = <int64_t*>self.status.data + <int>BUSY
        self.calls = <int64_t*>self.status.data + <int>CALLS

    def serve(self, double spin):
        cdef Bell* orders = &self.board.lanes[self.worker].orders
        cdef bint busy = True
        while True:
            busy = nap(orders, self.position + 1, spin if busy else 0, INFINITY)
            self.drain()

    cpdef int drain(self) except -1:
        """Carries out every order that is waiting."""
        cdef Lane* lane = self.board.lanes + self.worker
        cdef int64_t env
        cdef bint notify
        while bell_reached(&lane.orders, self.position + 1):
            env = self.board.entry(self.worker, self.position)[0]
            notify = env == MAIL or self.board.cells[env].notify
            if env == MAIL:
                self.host.read_mail()
            else:
                self.busy[0] = self.number + env - self.first + 1
                self.calls[0] += 1
                try:
                    self.carry_out(env, self.board.cells + env)
                except Exception as error:
                    raise self.host.blame(env - self.first, error) from error
                self.busy[0] = 0
            self.position += 1
            # Release: a Dispatcher that sees the count also sees the cell and the row.
            store_release(&lane.completed, self.position)
            if notify:
                bell_ring(&self.board.header.results, 1)
        return 0

    cdef int carry_out(self, int64_t env, Cell* cell) except -1:
        cdef int64_t index = env - self.first
        cdef bint ticket = cell.row < 0
        self.encoder.size = 0
        if cell.op in (RESET, RESET_WITH_NO_OPTIONS, ROLLOUT_RESET) or not cell.running:
            cell.reward = cell.terminated = cell.truncated = 0
            obs, info = self.reset(index, cell)
        else:
            result = self.steps[index](self.action(env))
            if len(result) != 5:
                raise Mismatch("its step must return (observation, reward, terminated, truncated, info)")
            obs, reward, terminated, truncated, info = result
            cell.reward = to_reward(reward)
            cell.terminated = <bint>terminated
            cell.truncated = <bint>truncated
            cell.score += cell.reward
            cell.length += 1
            if self.strict and not isfinite(cell.reward):
                raise Mismatch(f"its reward is not finite: {cell.reward}")
            if cell.terminated or cell.truncated:
                cell.running = False
                # Encoding makes a copy, so an env that reuses its arrays cannot overwrite these as it resets.
                if cell.op == STEP_AND_RESET:
                    self.encoder.add({"final_obs": obs, "final_info": info}, 0)
                elif cell.op == ROLLOUT_STEP:
                    self.note_ending(index, cell, obs, info)
                if cell.op != STEP:
                    obs, info = self.reset(index, cell)
        if cell.op < ROLLOUT_RESET and (type(info) is not dict or info):
            if not isinstance(info, dict):
                raise Mismatch(f"its info must be a dict, got {type(info).__name__}")
            self.encoder.add(info, 0)
        self.post_note(cell)
        if ticket:  # taken last, so that a slow env holds up no row
            cell.row = fetch_add(&self.board.header.ticket, 1) % self.board.rows
        self.write_obs(self.board.obs, cell.row, obs)
        if ticket:
            store_release(self.board.arrived + cell.row, env + 1)
        return 0

    cdef tuple reset(self, int64_t index, Cell* cell):
        arguments = self.host.reset_arguments.pop(index, {"options": {}} if cell.op == RESET_WITH_NO_OPTIONS else {})
        if arguments.get("seed") is not None or not self.game_goes_on(index):
            cell.score = cell.length = 0
        result = self.envs[index].reset(**arguments)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise Mismatch("its reset must return (observation, info)")
        cell.running = True
        return tuple(result)

    cdef bint game_goes_on(self, int64_t index) except -1:
        """A lost life may end an episode for the learner, but a score is a whole game's."""
        return self.games[index] is not None and self.games[index].game_goes_on

    cdef int note_ending(self, int64_t index, Cell* cell, obs, info) except -1:
        episode = final = None
        if not self.game_goes_on(index):
            metrics = info.get(EPISODE_METRICS, {}) if isinstance(info, dict) else {}
            episode = {"return": cell.score, "length": cell.length, **metrics}
        if not cell.terminated:
            self.write_obs(self.spare, 0, obs)
            final = [column.array for column in self.spare]
        self.encoder.add(episode, 0)
        return self.encoder.add(final, 0)

    cdef int post_note(self, Cell* cell) except -1:
        cell.note_size = self.encoder.size
        if cell.note_size > cell.note_room:  # doubling bounds the room that is left behind
            cell.note_room = 2 * cell.note_size
            cell.note_start = fetch_add(&self.board.header.notes_end, cell.note_room)
        if cell.note_size:
            memcpy(self.board.note(cell), self.encoder.data, cell.note_size)
        return 0

    cdef int write_obs(self, list columns, int64_t row, obs) except -1:
        cdef Py_ssize_t i
        cdef Column column
        for i in range(len(columns)):
            column, value = columns[i], obs
            try:
                for key in <tuple>self.paths[i]:
                    value = value[key]
            except (LookupError, TypeError):
                raise Mismatch(f"{column.name} is missing") from None
            column.write(row, value)
            if self.strict and not all_finite(column, row):
                raise Mismatch(f"{column.name} is not finite")
        return 0

    cdef object action(self, int64_t env):
        if self.action_tree == 0:
            return self.action_leaf(env, 0)
        return nest(self.action_tree, [self.action_leaf(env, i) for i in range(len(self.board.actions))])

    cdef object action_leaf(self, int64_t env, Py_ssize_t leaf):
        """A fresh array, which the env may keep; a numpy scalar if it has no dimensions."""
        cdef Column column = self.board.actions[leaf]
        cdef int typenum = self.board.action_types[env * len(self.board.actions) + leaf]
        cdef cnp.ndarray array = cnp.PyArray_EMPTY(column.ndim - 1, column.dims, typenum, 0)
        memcpy(array.data, column.at(env), cnp.PyArray_NBYTES(array))
        return array if array.ndim else PyArray_ToScalar(array.data, array)


cdef class Dispatcher:
    """The parent's end. Every `ids` and `rows` is a contiguous int64 array, and no env in `ids` is busy."""

    cdef Board board
    cdef cnp.ndarray own
    cdef int64_t* owner  # by env: its worker
    cdef int64_t* due  # by env: the `completed` count at which its last order is done
    cdef int64_t* submitted  # by worker
    cdef int64_t* scratch  # by worker
    cdef double spin

    def __init__(self, Board board, double spin):
        self.board, self.spin = board, spin
        self.own = np.zeros(2 * (board.envs + board.workers), np.int64)
        self.own[: board.envs] = np.repeat(np.arange(board.workers), np.diff(board.arrays["bounds"]))
        self.owner = <int64_t*>self.own.data
        self.due = self.owner + board.envs
        self.submitted = self.due + board.envs
        self.scratch = self.submitted + board.workers

    def submit(self, cnp.ndarray ids, cnp.ndarray rows, Op op, list actions):
        """Without `rows`, each env takes the ring's next row as it finishes. Bad actions order nothing."""
        cdef int64_t i, env, worker
        cdef Cell* cell
        if actions is not None:
            for i in range(len(actions)):
                self.write_actions(ids, i, actions[i])
        memset(self.scratch, 0, self.board.workers * sizeof(int64_t))
        for i in range(ids.shape[0]):
            env = (<int64_t*>ids.data)[i]
            worker, cell = self.owner[env], self.board.cells + env
            cell.op = op
            cell.row = -1 if rows is None else (<int64_t*>rows.data)[i]
            cell.notify = rows is None
            self.board.entry(worker, self.submitted[worker])[0] = env
            self.submitted[worker] += 1
            self.scratch[worker] += 1
            self.due[env] = self.submitted[worker]
        for worker in range(self.board.workers):
            if self.scratch[worker]:
                self.board.cells[self.board.entry(worker, self.submitted[worker] - 1)[0]].notify = True
                bell_ring(&self.board.lanes[worker].orders, self.scratch[worker])

    cdef int write_actions(self, cnp.ndarray ids, Py_ssize_t leaf, value) except -1:
        cdef Column column = self.board.actions[leaf]
        cdef cnp.ndarray array = cnp.PyArray_FROM_OF(value, cnp.NPY_ARRAY_C_CONTIGUOUS)
        cdef int64_t i, env, size, count = ids.shape[0]
        if (
            array.ndim != column.ndim
            or array.shape[0] != count
            or memcmp(array.shape + 1, column.dims, (array.ndim - 1) * sizeof(cnp.npy_intp))
        ):
            wanted = (count, *self.board.layout.actions[leaf].shape)
            raise Mismatch(f"actions{column.name} must have shape {wanted}, got {np.shape(array)}")
        if not cnp.PyArray_ISNUMBER(array):
            raise Mismatch(f"actions{column.name} must be numbers, got {array.dtype}")
        if cnp.PyArray_ITEMSIZE(array) > column.dims[column.ndim - 1] or not cnp.PyArray_ISNOTSWAPPED(array):
            array = array.astype(self.board.layout.actions[leaf].dtype)
        size = cnp.PyArray_NBYTES(array) // max(count, 1)
        for i in range(count):
            env = (<int64_t*>ids.data)[i]
            memcpy(column.at(env), array.data + i * size, size)
            self.board.action_types[env * len(self.board.actions) + leaf] = cnp.PyArray_TYPE(array)
        return 0

    def are_free(self, cnp.ndarray ids, cnp.ndarray pending):
        """Whether `ids` are envs, each named once and none of them pending."""
        cdef cnp.ndarray taken = cnp.PyArray_Copy(pending)
        cdef int64_t i, env
        for i in range(ids.shape[0]):
            env = (<int64_t*>ids.data)[i]
            if not 0 <= env < self.board.envs or taken.data[env]:
                return False
            taken.data[env] = True
        return True

    def mail(self, int64_t worker):
        """Tells an idle worker to read its channel."""
        self.board.entry(worker, self.submitted[worker])[0] = MAIL
        self.submitted[worker] += 1
        bell_ring(&self.board.lanes[worker].orders, 1)

    def wait(self, cnp.ndarray ids):
        """Waits for `ids`, or with None for every order. False means: check on the workers, then call again."""
        cdef int64_t i, env, late
        cdef uint32_t rung
        if ids is None:
            memcpy(self.scratch, self.submitted, self.board.workers * sizeof(int64_t))
        else:
            memset(self.scratch, 0, self.board.workers * sizeof(int64_t))
            for i in range(ids.shape[0]):
                env = (<int64_t*>ids.data)[i]
                self.scratch[self.owner[env]] = max(self.scratch[self.owner[env]], self.due[env])
        while True:
            rung, late = bell_count(&self.board.header.results), 0
            for i in range(self.board.workers):
                late += load_acquire(&self.board.lanes[i].completed) < self.scratch[i]
            if late == 0:
                return True
            # Each late worker will ring at least once more, so one wake-up serves for all of them.
            if not nap(&self.board.header.results, rung + late, self.spin, INFINITY):
                return False

    def take_rows(self, int64_t start, cnp.ndarray ids):
        """Waits for the rows from `start` on, and fills `ids` with their envs. Returns as `wait` does."""
        cdef int64_t i, late
        cdef uint32_t rung
        while True:
            rung, late = bell_count(&self.board.header.results), 0
            for i in range(ids.shape[0]):
                (<int64_t*>ids.data)[i] = load_acquire(self.board.arrived + start + i) - 1
                late += (<int64_t*>ids.data)[i] < 0
            if late == 0:
                memset(self.board.arrived + start, 0, ids.shape[0] * sizeof(int64_t))
                return True
            if not nap(&self.board.header.results, rung + late, self.spin, INFINITY):
                return False

    def rewind(self, int64_t row):
        """With every worker idle: forgets the rows not yet taken, and makes `row` the next."""
        memset(self.board.arrived, 0, self.board.rows * sizeof(int64_t))
        self.board.header.ticket = row

    def clear_lane(self, int64_t worker):
        """For the replacement of a dead worker, whose envs all need a reset."""
        cdef int64_t env
        memset(self.board.lanes + worker, 0, sizeof(Lane))
        self.submitted[worker] = 0
        for env in range(self.board.bounds[worker], self.board.bounds[worker + 1]):
            memset(self.board.cells + env, 0, sizeof(Cell))
            self.due[env] = 0

    def results(self, cnp.ndarray ids):
        """Rewards, terminations and truncations, and (position, values) for each env that left a note."""
        cdef cnp.ndarray rewards = cnp.PyArray_EMPTY(1, ids.shape, cnp.NPY_FLOAT64, 0)
        cdef cnp.ndarray terminated = cnp.PyArray_EMPTY(1, ids.shape, cnp.NPY_BOOL, 0)
        cdef cnp.ndarray truncated = cnp.PyArray_EMPTY(1, ids.shape, cnp.NPY_BOOL, 0)
        cdef list notes = []
        cdef int64_t i
        cdef Cell* cell
        for i in range(ids.shape[0]):
            cell = self.board.cells + (<int64_t*>ids.data)[i]
            (<double*>rewards.data)[i] = cell.reward
            terminated.data[i] = cell.terminated
            truncated.data[i] = cell.truncated
            if cell.note_size:
                notes.append((i, decode_all(self.board.note(cell), cell.note_size)))
        return rewards, terminated, truncated, notes
