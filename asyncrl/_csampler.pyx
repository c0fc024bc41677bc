"""The sampler's two ends: a Dispatcher in the parent orders steps, and a Stepper in each worker takes them.

An env is one object that takes orders, and has one or more slots. Each worker has a lane: a ring of env numbers that
the Dispatcher writes and the Stepper reads. An env's cell and slots belong to the Stepper from the order until
`completed` has passed it. Observations go straight to rows of the observation ring, and all else into a note.
"""

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabs, isfinite
from libc.stdint cimport uint8_t
from libc.string cimport memcmp, memcpy, memset

from asyncrl.core._ccolumn cimport Column
from asyncrl.core._csync cimport deadline_of, nap
from asyncrl.core.native cimport *
from asyncrl.sampler._cinfo cimport Encoder, decode_all
from asyncrl.sampler._cobs cimport ObsColumn

import numpy as np

from asyncrl.core.checks import Mismatch, conform
from asyncrl.core.child import BUSY, CALLS
from asyncrl.core.spaces import nest
from asyncrl.sampler.backends.masks import SlotMismatch
from asyncrl.sampler.backends.slots import as_reward, reset_result, step_result
from asyncrl.sampler.layout import as_rows

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_ToScalar(void*, cnp.ndarray)

cpdef enum Op:
    RESET
    RESET_WITH_NO_OPTIONS  # passes options={}
    STEP  # resets instead, if the episode is over
    STEP_AND_RESET  # gymnasium's same-step mode
    ROLLOUT_RESET  # these two drop the info; a step's note, if it has one, is (final observations, report)
    ROLLOUT_STEP

cdef enum:
    MAIL = -1  # in a lane, in place of an env: read a message from the channel
    SLOT_BYTES = 16  # a slot's share of Slots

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
    int64_t row  # the first of the env's
    uint8_t started, op, notify
    int64_t note_start, note_size, note_room
    int64_t padding[3]

# The state of one env's slots: arrays, end to end, so that a batch is copied whole and two envs share no bytes.
cdef struct Slots:
    double* reward
    uint8_t* chosen  # for the reset that is ordered
    uint8_t* acting  # its next action will be used
    uint8_t* first  # no transition of its episode is complete
    uint8_t* present  # the last step completed a transition
    uint8_t* terminated
    uint8_t* truncated
    uint8_t* finished  # the last step completed an Episode

cdef struct Episode:
    double score
    int64_t length

CELL = np.dtype({"names": ["row", "started"], "formats": ["i8", "?"], "offsets": [0, 8], "itemsize": sizeof(Cell)})


cdef inline int64_t* numbers(cnp.ndarray array) noexcept:
    return <int64_t*>array.data


cdef inline cnp.ndarray empty(cnp.npy_intp size, int typenum):
    return cnp.PyArray_EMPTY(1, &size, typenum, 0)


cdef inline int copy_from(cnp.ndarray array, void* to, Py_ssize_t size) except -1:
    assert cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_NBYTES(array) == size
    memcpy(to, array.data, size)
    return 0


cdef inline void clear(Slots slots, int64_t width) noexcept:
    """What a reset leaves: no reward, and nothing from `present` on."""
    memset(slots.reward, 0, width * sizeof(double))
    memset(slots.present, 0, 4 * width)


cdef class Board:
    """One process's view of everything shared.

    Env e has the slots from `starts[e]`, and worker w the envs from `bounds[w]`. `obs` has an array for each of the
    ring's leaves. Those of objects are private, and are filled from the notes.
    """

    cdef readonly list obs
    cdef readonly cnp.ndarray cells
    cdef dict arrays
    cdef list actions, objects
    cdef object layout, notes
    cdef cnp.ndarray note_bytes
    cdef Header* header
    cdef Lane* lanes
    cdef Cell* cell
    cdef char* slot_bytes
    cdef Episode* finished  # by slot: its last
    cdef int64_t* starts
    cdef int64_t* bounds
    cdef int64_t* entries  # every lane's ring, end to end
    cdef int64_t* arrived  # by an env's first row: that env, plus one
    cdef uint8_t* action_types
    cdef int64_t rows, workers, envs, size

    def __init__(self, segment, notes, layout, starts, bounds, int64_t rows):
        self.layout = layout
        self.notes = notes
        self.rows = rows
        self.workers = len(bounds) - 1
        self.envs = bounds[-1]
        self.size = starts[-1]
        fields = {
            "control": ((sizeof(Header) + self.workers * sizeof(Lane),), np.uint8),
            "cells": ((self.envs,), CELL),
            "slots": ((self.size, <int>SLOT_BYTES), np.uint8),
            "finished": ((self.size, sizeof(Episode)), np.uint8),
            "entries": ((self.envs + self.workers,), np.int64),
            "arrived": ((rows,), np.int64),
            "action_types": ((self.envs, len(layout.actions.leaves)), np.uint8),
        }
        fixed = [leaf for leaf in layout.ring if leaf.dtype != object]
        for index, leaf in enumerate(fixed):
            fields["obs", index] = (rows, *leaf.shape), leaf.dtype
        for index, leaf in enumerate(layout.actions.leaves):  # wide enough for any dtype: an env gets the caller's own
            fields["actions", index] = (self.size, *leaf.shape, max(8, leaf.dtype.itemsize)), np.uint8
        self.arrays = segment.arrays(fields)
        self.arrays.update(starts=np.array(starts, np.int64), bounds=np.array(bounds, np.int64))
        self.objects = [np.full(rows, None) for _ in layout.ring[len(fixed) :]]
        self.obs = [self.arrays["obs", index] for index in range(len(fixed))] + self.objects
        self.actions = [Column(self.arrays["actions", i], leaf.label) for i, leaf in enumerate(layout.actions.leaves)]
        self.cells = self.arrays["cells"]
        self.header = <Header*>self.pointer("control")
        self.lanes = <Lane*>(self.header + 1)
        self.cell = <Cell*>self.cells.data
        self.slot_bytes = self.pointer("slots")
        self.finished = <Episode*>self.pointer("finished")
        self.starts = <int64_t*>self.pointer("starts")
        self.bounds = <int64_t*>self.pointer("bounds")
        self.entries = <int64_t*>self.pointer("entries")
        self.arrived = <int64_t*>self.pointer("arrived")
        self.action_types = <uint8_t*>self.pointer("action_types")
        self.note_bytes = notes.bytes

    cdef char* pointer(self, name) except NULL:
        return (<cnp.ndarray>self.arrays[name]).data

    cdef inline int64_t width(self, int64_t env) noexcept:
        return self.starts[env + 1] - self.starts[env]

    cdef inline Slots slots(self, int64_t env) noexcept:
        cdef int64_t n = self.width(env)
        cdef double* rewards = <double*>(self.slot_bytes + SLOT_BYTES * self.starts[env])
        cdef uint8_t* at = <uint8_t*>(rewards + n)
        return Slots(rewards, at, at + n, at + 2 * n, at + 3 * n, at + 4 * n, at + 5 * n, at + 6 * n)

    def choose(self, cnp.ndarray chosen):
        """Says which slots the next reset is for, from a contiguous array of bool."""
        cdef int64_t env
        for env in range(self.envs):
            memcpy(self.slots(env).chosen, chosen.data + self.starts[env], self.width(env))

    def acting(self):
        cdef cnp.ndarray acting = empty(self.size, cnp.NPY_BOOL)
        cdef int64_t env
        for env in range(self.envs):
            memcpy(acting.data + self.starts[env], self.slots(env).acting, self.width(env))
        return acting

    cdef int64_t count_slots(self, cnp.ndarray envs) noexcept:
        cdef int64_t i
        cdef int64_t count = 0
        for i in range(envs.shape[0]):
            count += self.width(numbers(envs)[i])
        return count

    cdef inline int64_t* entry(self, int64_t worker, int64_t position) noexcept:
        """A lane holds one order for each of its envs, and one message."""
        cdef int64_t first = self.bounds[worker]
        return self.entries + first + worker + position % (self.bounds[worker + 1] - first + 1)

    cdef char* note(self, Cell* cell) except NULL:
        if cell.note_start + cell.note_room > self.note_bytes.shape[0]:
            self.note_bytes = self.notes.grow(cell.note_start + cell.note_room)
        return self.note_bytes.data + cell.note_start

    cdef list read_note(self, int64_t env):
        """The parent's side. Variable-size observations come last in a note, and go to their rows."""
        cdef Cell* cell = self.cell + env
        cdef list values = decode_all(self.note(cell), cell.note_size)
        if self.objects:
            for array, rows in zip(self.objects, values.pop()):
                array[cell.row : cell.row + len(rows)] = rows
        return values


cdef class Stepper:
    """The worker's end. `shard` holds the backends, reads the mail and words the errors."""

    cdef Board board
    cdef object shard, action_tree
    cdef list backends, steps, paths, columns
    cdef Encoder encoder
    cdef cnp.ndarray status, totals
    cdef Episode* so_far  # by slot
    cdef int64_t* busy
    cdef int64_t* calls
    cdef int64_t worker, first, number, position
    cdef bint strict, is_batch, picks_infos

    def __init__(self, Board board, int64_t worker, shard):
        self.board = board
        self.worker = worker
        self.shard = shard
        self.backends = shard.backends
        self.status = shard.status
        self.number = shard.first_number
        self.first = board.bounds[worker]
        self.strict = board.layout.strict
        self.is_batch = self.backends[0].is_batch
        self.steps = [backend.step for backend in self.backends]
        self.paths = None if self.is_batch else self.backends[0].paths
        self.action_tree = board.layout.action_tree
        fixed = zip(board.obs, board.layout.ring[: len(board.obs) - len(board.objects)])
        self.columns = [ObsColumn(array, leaf, self.strict) for array, leaf in fixed]
        self.encoder = Encoder()
        self.totals = np.zeros((board.size, sizeof(Episode)), np.uint8)
        self.so_far = <Episode*>self.totals.data
        self.busy = numbers(self.status) + <int>BUSY
        self.calls = numbers(self.status) + <int>CALLS

    def serve(self, double spin):
        cdef Bell* orders = &self.board.lanes[self.worker].orders
        cdef bint busy = True
        while True:
            busy = nap(orders, self.position + 1, spin if busy else 0, INFINITY)
            self.drain()

    cdef int drain(self) except -1:
        """Carries out every order that is waiting."""
        cdef Lane* lane = self.board.lanes + self.worker
        cdef int64_t env
        cdef bint notify
        self.picks_infos = self.backends[0].info_keys
        while bell_reached(&lane.orders, self.position + 1):
            env = self.board.entry(self.worker, self.position)[0]
            notify = env == MAIL or self.board.cell[env].notify
            if env == MAIL:
                self.shard.read_mail()
                self.picks_infos = self.backends[0].info_keys
            else:
                self.busy[0] = self.number + env - self.first + 1
                self.calls[0] += 1
                try:
                    self.carry_out(env, self.board.cell + env)
                except Exception as error:
                    raise self.shard.blame(env - self.first, error) from error
                self.busy[0] = 0
            self.position += 1
            # Release: a Dispatcher that sees the count also sees the cell, the slots and the rows.
            store_release(&lane.completed, self.position)
            if notify:
                bell_ring(&self.board.header.results, 1)
        return 0

    cdef int carry_out(self, int64_t env, Cell* cell) except -1:
        cdef bint ticket = cell.row < 0
        cdef bint resets = cell.op in (RESET, RESET_WITH_NO_OPTIONS, ROLLOUT_RESET)
        cdef int64_t width = self.board.width(env)
        cdef Py_ssize_t i
        cdef ObsColumn column
        self.encoder.size = 0
        obs = self.run_batch(env, cell, resets) if self.is_batch else self.run_single(env, cell, resets)
        cell.started = True
        if self.board.objects:
            self.encoder.add((obs if self.is_batch else self.as_batch(obs))[len(self.columns) :], 0)
        self.post_note(cell)
        if ticket:  # taken last, so that a slow env holds up no row
            cell.row = fetch_add(&self.board.header.ticket, width) % self.board.rows
        for i in range(len(self.columns)):
            column = <ObsColumn>self.columns[i]
            if self.is_batch:
                column.array[cell.row : cell.row + width] = obs[i]
            else:
                column.write(cell.row, self.leaf_of(obs, i))
            if self.strict:
                column.check(column.at(cell.row), width, None)
        if ticket:
            store_release(self.board.arrived + cell.row, env + 1)
        return 0

    cdef object run_single(self, int64_t env, Cell* cell, bint resets):
        """Returns the observation."""
        cdef Slots slot = self.board.slots(env)
        cdef bint ended
        backend = self.backends[env - self.first]
        if resets or not slot.acting[0]:
            clear(slot, 1)
            obs, info = self.reset_single(env, cell)
        else:
            result = self.steps[env - self.first](self.action(env))
            if type(result) is not tuple or len(<tuple>result) != 5:
                result = step_result(result)
            obs, reward, terminated, truncated, info = <tuple>result
            slot.reward[0] = reward if isinstance(reward, (float, int)) else as_reward(reward)
            slot.terminated[0] = <bint>terminated
            slot.truncated[0] = <bint>truncated
            slot.present[0] = True
            ended = slot.terminated[0] or slot.truncated[0]
            slot.acting[0] = not ended
            self.count(env, slot, 1, ended and backend.goes_on)
            # Encoding makes a copy, so an env that reuses its arrays cannot overwrite these as it resets.
            if cell.op == STEP_AND_RESET and ended:
                self.encoder.add({"final_obs": obs, "final_info": info}, 0)
            elif cell.op == ROLLOUT_STEP and (ended or self.picks_infos):
                wanted = ended and (not slot.terminated[0] or backend.terminal_obs)
                finals = (np.zeros(1, np.int64), self.as_batch(obs)) if wanted else None
                self.note_for_rollout(finals, backend.report(info, [0] if slot.finished[0] else []))
            if ended and cell.op != STEP:
                obs, info = self.reset_single(env, cell)
        self.note_info(cell, info)
        return obs

    cdef tuple reset_single(self, int64_t env, Cell* cell):
        backend = self.backends[env - self.first]
        arguments = self.reset_arguments(env, cell)
        if arguments.get("seed") is not None or not backend.goes_on:
            self.so_far[self.board.starts[env]] = Episode(0, 0)
        result = reset_result(backend.reset(**arguments))
        self.board.slots(env).acting[0] = True
        self.board.slots(env).first[0] = True
        return result

    cdef list run_batch(self, int64_t env, Cell* cell, bint resets):
        """Returns the observations' leaves."""
        cdef int64_t i
        cdef int64_t width = self.board.width(env)
        cdef Slots slots = self.board.slots(env)
        backend = self.backends[env - self.first]
        if resets:
            info = backend.reset(np.frombuffer(slots.chosen[:width], bool), **self.reset_arguments(env, cell))
            clear(slots, width)
            for i in range(width):
                if slots.chosen[i]:
                    slots.first[i] = True
                    self.so_far[self.board.starts[env] + i] = Episode(0, 0)
        else:
            actions = [self.action_leaf(env, i) for i in range(len(self.board.actions))]
            step = backend.step(actions, cell.op == ROLLOUT_STEP)
            copy_from(step.rewards, slots.reward, width * sizeof(double))
            copy_from(step.terminated, slots.terminated, width)
            copy_from(step.truncated, slots.truncated, width)
            copy_from(step.present, slots.present, width)
            self.count(env, slots, width, False)
            info = step.info
            if cell.op == ROLLOUT_STEP:
                self.note_for_rollout(step.finals, info)
        copy_from(backend.acting, slots.acting, width)
        self.note_info(cell, info)
        return backend.obs

    cdef inline int count(self, int64_t env, Slots slots, int64_t width, bint goes_on) except -1:
        """Adds a step to the slots' episodes."""
        cdef Episode* so_far = self.so_far + self.board.starts[env]
        cdef Episode* finished = self.board.finished + self.board.starts[env]
        cdef int64_t i
        cdef uint8_t ended
        for i in range(width if self.strict else 0):
            if not fabs(slots.reward[i]) <= FLT_MAX and slots.present[i]:
                fault = "is beyond float32's range" if isfinite(slots.reward[i]) else "is not finite"
                raise SlotMismatch(f"its reward {fault}: {slots.reward[i]}", i)
        for i in range(width):  # with no branch, so that it is vectorised
            ended = slots.present[i] & (slots.terminated[i] | slots.truncated[i])
            slots.finished[i] = ended & (not goes_on)
            slots.first[i] = ended | (slots.first[i] & ~slots.present[i])
        for i in range(width):
            if slots.present[i]:
                so_far[i].score += slots.reward[i]
                so_far[i].length += 1
                if slots.finished[i]:
                    finished[i] = so_far[i]
                    so_far[i] = Episode(0, 0)
        return 0

    cdef dict reset_arguments(self, int64_t env, Cell* cell):
        usual = {"options": {}} if cell.op == RESET_WITH_NO_OPTIONS else {}
        return self.shard.reset_arguments.pop(env - self.first, usual)

    cdef int note_info(self, Cell* cell, info) except -1:
        if cell.op < ROLLOUT_RESET and (type(info) is not dict or info):
            if not isinstance(info, dict):
                raise Mismatch(f"its info must be a dict, got {type(info).__name__}")
            self.encoder.add(info, 0)
        return 0

    cdef int note_for_rollout(self, finals, report) except -1:
        cdef ObsColumn column
        cdef cnp.ndarray rows
        if finals is not None:
            for column, rows in zip(self.columns, finals[1]):
                column.check(rows.data, rows.shape[0], finals[0])
        if finals is not None or report is not None:
            self.encoder.add((finals, report), 0)
        return 0

    cdef int post_note(self, Cell* cell) except -1:
        cell.note_size = self.encoder.size
        if cell.note_size > cell.note_room:  # doubling bounds the room that is left behind
            cell.note_room = 2 * cell.note_size
            cell.note_start = fetch_add(&self.board.header.notes_end, cell.note_room)
        if cell.note_size:
            memcpy(self.board.note(cell), self.encoder.data, cell.note_size)
        return 0

    cdef object leaf_of(self, obs, Py_ssize_t leaf):
        try:
            for key in <tuple>self.paths[leaf]:
                obs = obs[key]
        except (LookupError, TypeError):
            raise Mismatch(f"its observation{self.board.layout.ring[leaf].label} is missing") from None
        return obs

    cdef list as_batch(self, obs):
        """A single env's observation as the ring's leaves, each of one row."""
        return [as_rows(leaf, [self.leaf_of(obs, i)], 1) for i, leaf in enumerate(self.board.layout.ring)]

    cdef object action(self, int64_t env):
        if self.action_tree == 0:
            return self.action_leaf(env, 0)
        return nest(self.action_tree, [self.action_leaf(env, i) for i in range(len(self.board.actions))])

    cdef object action_leaf(self, int64_t env, Py_ssize_t leaf):
        """A fresh array, which the env may keep; a numpy scalar if it has no dimensions."""
        cdef Column column = self.board.actions[leaf]
        cdef int typenum = self.board.action_types[env * len(self.board.actions) + leaf]
        cdef cnp.npy_intp[64] shape
        shape[0] = self.board.width(env)
        memcpy(shape + 1, column.dims, (column.ndim - 1) * sizeof(cnp.npy_intp))
        cdef int skipped = not self.is_batch
        cdef cnp.ndarray array = cnp.PyArray_EMPTY(column.ndim - skipped, shape + skipped, typenum, 0)
        memcpy(array.data, column.at(self.board.starts[env]), cnp.PyArray_NBYTES(array))
        return array if array.ndim else PyArray_ToScalar(array.data, array)


cdef class Dispatcher:
    """The parent's end. Every `envs` and `rows` is a contiguous int64 array, and no env in `envs` is busy.

    Actions and results have a row for each slot of `envs`, in order. A wait calls `check` at every tick.
    """

    cdef public Stepper local  # if the envs are in this process
    cdef public double waited
    cdef Board board
    cdef cnp.ndarray own
    cdef int64_t* owner  # by env: its worker
    cdef int64_t* due  # by env: the `completed` count at which its last order is done
    cdef int64_t* submitted  # by worker
    cdef int64_t* scratch  # by worker
    cdef int64_t* env_of  # by slot
    cdef double spin

    def __init__(self, Board board, double spin):
        self.board = board
        self.spin = spin
        owners = np.repeat(np.arange(board.workers), np.diff(board.arrays["bounds"]))
        envs = np.repeat(np.arange(board.envs), np.diff(board.arrays["starts"]))
        self.own = np.concatenate([owners, np.zeros(board.envs + 2 * board.workers, np.int64), envs])
        self.owner = numbers(self.own)
        self.due = self.owner + board.envs
        self.submitted = self.due + board.envs
        self.scratch = self.submitted + board.workers
        self.env_of = self.scratch + board.workers

    def submit(self, cnp.ndarray envs, cnp.ndarray rows, Op op, list actions):
        """Without `rows`, each env takes the ring's next rows as it finishes. Bad actions order nothing."""
        cdef int64_t i, env, worker
        cdef Cell* cell
        if actions is not None:
            for i in range(len(self.board.actions)):
                self.write_actions(envs, i, actions[i])
        memset(self.scratch, 0, self.board.workers * sizeof(int64_t))
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            worker = self.owner[env]
            cell = self.board.cell + env
            cell.op = op
            cell.row = -1 if rows is None else numbers(rows)[i]
            cell.notify = rows is None
            self.board.entry(worker, self.submitted[worker])[0] = env
            self.submitted[worker] += 1
            self.scratch[worker] += 1
            self.due[env] = self.submitted[worker]
        for worker in range(self.board.workers):
            if self.scratch[worker]:
                self.board.cell[self.board.entry(worker, self.submitted[worker] - 1)[0]].notify = True
                bell_ring(&self.board.lanes[worker].orders, self.scratch[worker])
        cdef double start
        if self.local is not None:
            start = now()
            self.local.drain()
            self.waited += now() - start

    cdef int write_actions(self, cnp.ndarray envs, Py_ssize_t leaf, value) except -1:
        cdef Column column = self.board.actions[leaf]
        cdef cnp.ndarray array = cnp.PyArray_FROM_OF(value, cnp.NPY_ARRAY_C_CONTIGUOUS)
        cdef int64_t i, env, size
        cdef int64_t count = self.board.count_slots(envs)
        if count == 0 and cnp.PyArray_SIZE(array) == 0:
            return 0
        if (
            array.ndim != column.ndim
            or array.shape[0] != count
            or memcmp(array.shape + 1, column.dims, (array.ndim - 1) * sizeof(cnp.npy_intp))
        ):
            wanted = (count, *self.board.layout.actions.leaves[leaf].shape)
            raise Mismatch(f"actions{column.name} must have shape {wanted}, got {np.shape(array)}")
        if not cnp.PyArray_ISNUMBER(array):
            raise Mismatch(f"actions{column.name} must be numbers, got {array.dtype}")
        if cnp.PyArray_ITEMSIZE(array) > column.dims[column.ndim - 1] or not cnp.PyArray_ISNOTSWAPPED(array):
            declared = self.board.layout.actions.leaves[leaf].dtype
            array = conform(f"actions{column.name}", array, np.shape(array), declared)
        size = cnp.PyArray_NBYTES(array) // count
        cdef char* source = array.data
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            memcpy(column.at(self.board.starts[env]), source, size * self.board.width(env))
            source += size * self.board.width(env)
            self.board.action_types[env * len(self.board.actions) + leaf] = cnp.PyArray_TYPE(array)
        return 0

    def free_envs(self, cnp.ndarray slots, cnp.ndarray pending):
        """The envs that `slots` make up, or None unless each is whole, in order, named once and not pending."""
        cdef cnp.ndarray taken = cnp.PyArray_Copy(pending)
        cdef cnp.ndarray envs = empty(min(slots.shape[0], self.board.envs), cnp.NPY_INT64)
        cdef int64_t env, slot
        cdef int64_t i = 0
        cdef int64_t count = 0
        while i < slots.shape[0]:
            if not 0 <= numbers(slots)[i] < self.board.size:
                return None
            env = self.env_of[numbers(slots)[i]]
            if taken.data[env] or i + self.board.width(env) > slots.shape[0]:
                return None
            for slot in range(self.board.starts[env], self.board.starts[env + 1]):
                if numbers(slots)[i] != slot:
                    return None
                i += 1
            taken.data[env] = True
            numbers(envs)[count] = env
            count += 1
        return envs if count == envs.shape[0] else envs[:count]

    def slots_of(self, cnp.ndarray envs):
        cdef cnp.ndarray slots = empty(self.board.count_slots(envs), cnp.NPY_INT64)
        cdef int64_t* out = numbers(slots)
        cdef int64_t i, slot
        for i in range(envs.shape[0]):
            for slot in range(self.board.starts[numbers(envs)[i]], self.board.starts[numbers(envs)[i] + 1]):
                out[0] = slot
                out += 1
        return slots

    def mail(self, int64_t worker):
        """Tells an idle worker to read its channel."""
        self.board.entry(worker, self.submitted[worker])[0] = MAIL
        self.submitted[worker] += 1
        bell_ring(&self.board.lanes[worker].orders, 1)

    cdef int64_t count_late(self, cnp.ndarray envs) noexcept:
        """How many workers have yet to finish the orders of `envs`, or with None any order."""
        cdef int64_t i, env
        cdef int64_t late = 0
        if envs is None:
            memcpy(self.scratch, self.submitted, self.board.workers * sizeof(int64_t))
        else:
            memset(self.scratch, 0, self.board.workers * sizeof(int64_t))
            for i in range(envs.shape[0]):
                env = numbers(envs)[i]
                self.scratch[self.owner[env]] = max(self.scratch[self.owner[env]], self.due[env])
        for i in range(self.board.workers):
            late += load_acquire(&self.board.lanes[i].completed) < self.scratch[i]
        return late

    cdef int sleep(self, uint32_t target, check, double deadline) except -1:
        cdef double start = now()
        if self.local is not None:
            self.local.drain()  # what an interrupt left undone
        elif not nap(&self.board.header.results, target, self.spin, deadline):
            check()
        self.waited += now() - start
        return 0

    def wait(self, cnp.ndarray envs, check, timeout=None):
        """Waits for `envs`, or with None for every order. False if the time runs out."""
        cdef double deadline = deadline_of(timeout)
        cdef int64_t late
        cdef uint32_t rung
        while True:
            rung = bell_count(&self.board.header.results)
            late = self.count_late(envs)
            if late == 0 or now() >= deadline:
                return late == 0
            # Each late worker will ring at least once more, so one wake-up serves for all of them.
            self.sleep(rung + late, check, deadline)

    def take_rows(self, int64_t start, int64_t count, check):
        """Waits for `count` rows from `start` on, and returns their envs, which all have equally many slots."""
        cdef int64_t width = self.board.width(0)
        cdef cnp.ndarray envs = empty(count // width, cnp.NPY_INT64)
        cdef int64_t i, late
        cdef uint32_t rung
        while True:
            rung = bell_count(&self.board.header.results)
            late = 0
            for i in range(envs.shape[0]):
                numbers(envs)[i] = load_acquire(self.board.arrived + start + i * width) - 1
                late += numbers(envs)[i] < 0
            if late == 0:
                for i in range(envs.shape[0]):
                    self.board.arrived[start + i * width] = 0
                return envs
            self.sleep(rung + late, check, INFINITY)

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
            memset(self.board.cell + env, 0, sizeof(Cell))
            self.due[env] = 0

    def results(self, cnp.ndarray envs):
        """Rewards, terminations and truncations, and (first position, infos) for each env that has infos."""
        cdef int64_t count = self.board.count_slots(envs)
        cdef cnp.ndarray rewards = empty(count, cnp.NPY_FLOAT64)
        cdef cnp.ndarray terminated = empty(count, cnp.NPY_BOOL)
        cdef cnp.ndarray truncated = empty(count, cnp.NPY_BOOL)
        cdef list notes = []
        cdef int64_t i, env, width
        cdef int64_t position = 0
        cdef Slots slots
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            if self.board.cell[env].note_size:
                notes.append((position, self.board.read_note(env)))
            slots = self.board.slots(env)
            width = self.board.width(env)
            memcpy(<double*>rewards.data + position, slots.reward, width * sizeof(double))
            memcpy(terminated.data + position, slots.terminated, width)
            memcpy(truncated.data + position, slots.truncated, width)
            position += width
        return rewards, terminated, truncated, notes


cdef class Tape:
    """The results of one rollout, [T, B]. Env e has the columns from `columns[e]`. It is made with every worker idle.

    `first` and `acting` have one row more, for what follows the last step. `notes` are (t, env, index of the env's
    first new episode, note).
    """

    cdef readonly cnp.ndarray rewards, terminated, truncated, present, first, acting
    cdef readonly list episodes, notes
    cdef Board board
    cdef cnp.ndarray columns

    def __init__(self, Board board, int64_t length, cnp.ndarray columns):
        cdef int64_t env
        self.board = board
        self.columns = columns
        self.rewards = np.zeros((length, board.size), np.float32)
        self.terminated = np.zeros((length, board.size), bool)
        self.truncated = np.zeros((length, board.size), bool)
        self.present = np.zeros((length, board.size), bool)
        self.first = np.empty((length + 1, board.size), bool)
        self.acting = np.empty((length + 1, board.size), bool)
        self.episodes = []
        self.notes = []
        for env in range(board.envs):
            self.write_state(env, numbers(columns)[env])

    cdef inline void write_state(self, int64_t env, int64_t at) noexcept:
        memcpy(self.first.data + at, self.board.slots(env).first, self.board.width(env))
        memcpy(self.acting.data + at, self.board.slots(env).acting, self.board.width(env))

    def write(self, int64_t t, cnp.ndarray envs):
        """Takes down the step that `envs` have just finished."""
        cdef int64_t i, env, at
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            if self.board.cell[env].note_size:
                for note in self.board.read_note(env):
                    self.notes.append((t, env, len(self.episodes), note))
            at = t * self.board.size + numbers(self.columns)[env]
            self.write_outcome(env, at)
            self.write_state(env, at + self.board.size)

    cdef int write_outcome(self, int64_t env, int64_t at) except -1:
        cdef Slots slots = self.board.slots(env)
        cdef float* rewards = <float*>self.rewards.data + at
        cdef char* terminated = self.terminated.data + at
        cdef char* truncated = self.truncated.data + at
        cdef int64_t start = self.board.starts[env]
        cdef int64_t i
        cdef Episode episode
        memcpy(self.present.data + at, slots.present, self.board.width(env))
        for i in range(self.board.width(env)):
            if not slots.present[i]:
                continue
            if fabs(slots.reward[i]) > FLT_MAX and isfinite(slots.reward[i]):
                raise Mismatch(f"a reward of env {start + i} is beyond float32's range: {slots.reward[i]}")
            rewards[i] = slots.reward[i]
            if slots.terminated[i] or slots.truncated[i]:
                terminated[i] = slots.terminated[i]
                truncated[i] = not slots.terminated[i]
            if slots.finished[i]:
                episode = self.board.finished[start + i]
                self.episodes.append({"return": episode.score, "length": episode.length, "env": start + i})
        return 0
