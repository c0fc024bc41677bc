"""The sampler's per-step path: a Dispatcher in the parent orders steps, and a Stepper in each worker takes them.

An env is a gymnasium env, a game or a batched env, and has one slot for each of its agents or copies. Each worker has a
lane: a circular queue of env numbers that the Dispatcher writes and the Stepper reads. From an order until the lane's
`completed` count passes it, only the Stepper may touch that env's state and slots. Fixed-size observations go straight
into the observation ring. Infos and other variable-size data are encoded as the env's payload.
"""

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabs, fabsf, isfinite
from libc.stdint cimport uint8_t
from libc.string cimport memcmp, memcpy, memset

from asyncrl.core.shared._ccolumn cimport Column
from asyncrl.core.shared._csync cimport deadline_of, wait_one_tick
from asyncrl.core.native cimport *
from asyncrl.sampler._cinfo cimport Encoder, decode_all

import numpy as np

from asyncrl.core.checks import Mismatch, conform
from asyncrl.core.processes.child import BUSY, CALLS
from asyncrl.core.spaces import nest
from asyncrl.sampler.backends.masks import NAMES
from asyncrl.sampler.backends.slots import as_reward, reset_result, step_result
from asyncrl.sampler.layout import as_rows

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_ToScalar(void*, cnp.ndarray)

cdef extern from "asyncrl/sampler/episodes.h":
    void add_steps(double*, uint8_t*, uint8_t*, uint8_t*, uint8_t*, uint8_t*, double*, int64_t*, size_t)
    void clear_episodes(uint8_t*, double*, int64_t*, size_t)

cpdef enum Op:
    RESET
    RESET_WITH_NO_OPTIONS  # passes options={}
    STEP  # resets instead, if the episode is over
    STEP_AND_RESET  # gymnasium's same-step mode
    ROLLOUT_RESET  # The rollout orders drop the info. A step's payload, if any, is (final observations, InfoValues).
    ROLLOUT_STEP

cdef enum:
    REQUEST = -1  # in a lane, in place of an env's number: the worker should read a request from its channel
    SLOT_BYTES = 16  # the bytes that one slot takes in the arrays of Slots

cdef struct Header:
    Bell results
    int64_t next_row  # the next row of the observation ring, for orders that name none
    int64_t payloads_end
    int64_t padding[6]

cdef struct Lane:
    Bell orders  # counts the entries written
    int64_t completed
    double busy  # the seconds that the worker has spent on orders
    int64_t padding[6]

cdef struct EnvState:
    int64_t row  # the env's first row in the observation ring
    uint8_t started, op, notify
    int64_t payload_start, payload_size, payload_room
    int64_t padding[3]

# The state of one env's slots: arrays, end to end, so that a batch is copied whole and two envs share no bytes.
cdef struct Slots:
    double* reward
    uint8_t* chosen  # the ordered reset applies to this slot
    uint8_t* acting  # its next action will be used
    uint8_t* first  # no transition of its episode is complete
    uint8_t* present  # the last step completed a transition
    uint8_t* terminated
    uint8_t* truncated
    uint8_t* finished  # the last step completed an Episode

cdef struct Episode:
    double score
    int64_t length

cdef str MASK, MASKS
MASK, MASKS = NAMES
ENV_STATE = np.dtype({"names": ["row", "started"], "formats": ["i8", "?"], "itemsize": sizeof(EnvState)})


cdef inline int64_t* numbers(cnp.ndarray array) noexcept:
    return <int64_t*>array.data


cdef inline cnp.ndarray empty(cnp.npy_intp size, int typenum):
    return cnp.PyArray_EMPTY(1, &size, typenum, 0)


cdef inline int copy_from(cnp.ndarray array, void* to, Py_ssize_t size) except -1:
    assert cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_NBYTES(array) == size
    if array.data != to:  # An env that writes in place has put it there already.
        memcpy(to, array.data, size)
    return 0


cdef inline void clear(Slots slots, int64_t width) noexcept:
    """Zeroes the rewards and the four flags from `present` on, as a reset must."""
    memset(slots.reward, 0, width * sizeof(double))
    memset(slots.present, 0, 4 * width)


cdef class ObsColumn(Column):
    """The ring's array for one observation leaf. If `strict`, floats must fit float32, and categories their space."""

    cdef object leaf
    cdef bint floats, categories
    cdef cnp.ndarray low, high

    def __init__(self, cnp.ndarray array not None, leaf, bint strict):
        super().__init__(array, f"its observation{leaf.label}")
        self.leaf = leaf
        self.floats = strict and leaf.dtype.kind == "f"
        self.categories = strict and leaf.kind in ("Discrete", "MultiDiscrete")
        if self.categories:
            self.low, self.high = leaf.bounds()

    cdef bint surely_valid(self, const char* data, Py_ssize_t count) noexcept:
        """Checks the common dtypes, in loops with no early exit so that they vectorise. Other dtypes give False."""
        cdef Py_ssize_t i, size = self.row_bytes // cnp.PyArray_ITEMSIZE(self.array)
        cdef int invalid = 0
        if self.typenum == cnp.NPY_FLOAT32:
            for i in range(count * size):
                invalid |= not fabsf((<float*>data)[i]) <= FLT_MAX
        elif self.typenum == cnp.NPY_FLOAT64:
            for i in range(count * size):
                invalid |= not fabs((<double*>data)[i]) <= FLT_MAX
        elif self.typenum == cnp.NPY_INT64:
            for i in range(count * size):
                invalid |= not numbers(self.low)[i % size] <= (<int64_t*>data)[i] <= numbers(self.high)[i % size]
        else:
            return False
        return not invalid

    cdef int check(self, const char* data, Py_ssize_t count, object slots) except -1:
        """Checks `count` rows of `data`. They belong to the backend's `slots`, or with None to its first slots."""
        if not (self.floats or self.categories) or self.surely_valid(data, count):
            return 0
        values = np.frombuffer(data[: count * self.row_bytes], self.leaf.dtype).reshape(count, self.leaf.size)
        valid = abs(values) <= np.float32(FLT_MAX) if self.floats else (self.low <= values) & (values <= self.high)
        if valid.all():
            return 0
        row, element = np.argwhere(~valid)[0].tolist()
        value = values[row, element]
        if self.categories:
            fault = f"is {value}, outside its space's {self.low[element]} to {self.high[element]}"
        else:
            fault = f"is beyond float32's range: {value!s}" if np.isfinite(value) else f"is not finite: {value}"
        raise Mismatch(f"{self.name} {fault}", row if slots is None else int(slots[row]))


cdef class SharedBuffers:
    """One process's view of the memory that the Dispatcher and the Steppers share.

    Env e's slots begin at `starts[e]`, and worker w's envs at `bounds[w]`. `obs` has an array for each observation
    leaf. A variable-size leaf's array holds objects, is private to the process, and is filled from the payloads.
    """

    cdef readonly list obs
    cdef readonly cnp.ndarray env_states
    cdef dict arrays
    cdef list actions, objects
    cdef object layout, payloads
    cdef cnp.ndarray payload_bytes
    cdef Header* header
    cdef Lane* lanes
    cdef EnvState* states
    cdef char* slot_bytes
    cdef Episode* finished  # by slot: the last episode that it finished
    cdef int64_t* starts
    cdef int64_t* bounds
    cdef int64_t* entries  # every lane's ring, end to end
    cdef int64_t* arrived  # by row: one plus the number of the env whose new observations start there, or 0
    cdef uint8_t* action_types
    cdef int64_t rows, workers, envs, size

    def __init__(self, segment, payloads, layout, starts, bounds, int64_t rows):
        self.layout = layout
        self.payloads = payloads
        self.rows = rows
        self.workers = len(bounds) - 1
        self.envs = bounds[-1]
        self.size = starts[-1]
        fields = {
            "control": ((sizeof(Header) + self.workers * sizeof(Lane),), np.uint8),
            "env_states": ((self.envs,), ENV_STATE),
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
        self.env_states = self.arrays["env_states"]
        self.header = <Header*>self.pointer("control")
        self.lanes = <Lane*>(self.header + 1)
        self.states = <EnvState*>self.env_states.data
        self.slot_bytes = self.pointer("slots")
        self.finished = <Episode*>self.pointer("finished")
        self.starts = <int64_t*>self.pointer("starts")
        self.bounds = <int64_t*>self.pointer("bounds")
        self.entries = <int64_t*>self.pointer("entries")
        self.arrived = <int64_t*>self.pointer("arrived")
        self.action_types = <uint8_t*>self.pointer("action_types")
        self.payload_bytes = payloads.bytes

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
        """Marks the slots that the next reset applies to. `chosen` is a contiguous array of bool."""
        cdef int64_t env
        for env in range(self.envs):
            memcpy(self.slots(env).chosen, chosen.data + self.starts[env], self.width(env))

    def busy_seconds(self):
        """Returns the mean time that a worker has spent on orders."""
        return sum([self.lanes[worker].busy for worker in range(self.workers)]) / self.workers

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
        """A lane holds one order for each of its envs, and one request."""
        cdef int64_t first = self.bounds[worker]
        return self.entries + first + worker + position % (self.bounds[worker + 1] - first + 1)

    cdef char* payload(self, EnvState* state) except NULL:
        if state.payload_start + state.payload_room > self.payload_bytes.shape[0]:
            self.payload_bytes = self.payloads.grow(state.payload_start + state.payload_room)
        return self.payload_bytes.data + state.payload_start

    cdef list read_payload(self, int64_t env, bint views=False):
        """Decodes a payload in the parent. Variable-size observations come last in it, and go to their rows."""
        cdef EnvState* state = self.states + env
        cdef char* start = self.payload(state)
        cdef list values = decode_all(start, state.payload_size, self.payload_bytes if views else None)
        if self.objects:
            for array, rows in zip(self.objects, values.pop()):
                array[state.row : state.row + len(rows)] = rows
        return values


cdef class Stepper:
    """The worker's end. Its `shard` holds the backends, serves requests and says which env an error came from."""

    cdef SharedBuffers buffers
    cdef object shard, action_tree
    cdef list backends, steps, paths, columns
    cdef Encoder encoder
    cdef cnp.ndarray status, totals
    cdef double* scores  # by slot: its episode's so far
    cdef int64_t* lengths
    cdef int64_t* busy
    cdef int64_t* calls
    cdef int64_t worker, first, number, position
    cdef bint strict, is_batch, picks_infos, in_place, watches_infos
    cdef object lent_row  # An env that writes in place has the rows from this one on.

    def __init__(self, SharedBuffers buffers, int64_t worker, shard):
        self.buffers = buffers
        self.worker = worker
        self.shard = shard
        self.backends = shard.backends
        self.status = shard.status
        self.number = shard.first_number
        self.first = buffers.bounds[worker]
        self.strict = buffers.layout.strict
        self.is_batch = self.backends[0].is_batch
        self.in_place = self.backends[0].in_place
        self.watches_infos = self.backends[0].watches_infos
        self.steps = [backend.step for backend in self.backends]
        self.paths = None if self.is_batch else self.backends[0].paths
        self.action_tree = buffers.layout.action_tree
        fixed = zip(buffers.obs, buffers.layout.ring[: len(buffers.obs) - len(buffers.objects)])
        self.columns = [ObsColumn(array, leaf, self.strict) for array, leaf in fixed]
        self.encoder = Encoder()
        self.totals = np.zeros((2, buffers.size), np.int64)
        self.scores = <double*>self.totals.data
        self.lengths = numbers(self.totals) + buffers.size
        self.busy = numbers(self.status) + <int>BUSY
        self.calls = numbers(self.status) + <int>CALLS

    def serve(self, double spin):
        cdef Bell* orders = &self.buffers.lanes[self.worker].orders
        cdef bint busy = True
        cdef double start
        while True:
            busy = wait_one_tick(orders, self.position + 1, spin if busy else 0, INFINITY)
            start = now()
            self.drain()
            self.buffers.lanes[self.worker].busy += now() - start

    cdef int drain(self) except -1:
        """Carries out every order that is waiting."""
        cdef Lane* lane = self.buffers.lanes + self.worker
        cdef int64_t env
        cdef bint notify
        self.picks_infos = self.backends[0].info_keys
        while bell_reached(&lane.orders, self.position + 1):
            env = self.buffers.entry(self.worker, self.position)[0]
            notify = env == REQUEST or self.buffers.states[env].notify
            if env == REQUEST:
                self.shard.serve_request()
                self.picks_infos = self.backends[0].info_keys
            else:
                self.busy[0] = self.number + env - self.first + 1
                self.calls[0] += 1
                try:
                    self.carry_out(env, self.buffers.states + env)
                except Exception as error:
                    raise self.shard.blame(env - self.first, error) from error
                self.busy[0] = 0
            self.position += 1
            # Release: a Dispatcher that sees the count also sees the state, the slots and the rows.
            store_release(&lane.completed, self.position)
            if notify:
                bell_ring(&self.buffers.header.results, 1)
        return 0

    cdef int carry_out(self, int64_t env, EnvState* state) except -1:
        cdef bint takes_next_row = state.row < 0
        cdef bint resets = state.op in (RESET, RESET_WITH_NO_OPTIONS, ROLLOUT_RESET)
        cdef int64_t width = self.buffers.width(env)
        cdef Py_ssize_t i
        cdef ObsColumn column
        self.encoder.begin(self.buffers.payload(state), state.payload_room)
        obs = self.run_batch(env, state, resets) if self.is_batch else self.run_single(env, state, resets)
        state.started = True
        if self.buffers.objects:
            self.encoder.add((obs if self.is_batch else self.as_batch(obs))[len(self.columns) :], 0)
        self.post_payload(state)
        if takes_next_row:  # The row is taken last, so that a slow env holds up no other.
            state.row = fetch_add(&self.buffers.header.next_row, width) % self.buffers.rows
        for i in range(len(self.columns)):
            column = <ObsColumn>self.columns[i]
            if self.is_batch:
                column.array[state.row : state.row + width] = obs[i]
            else:
                column.write(state.row, self.leaf_of(obs, i))
            if self.strict:
                column.check(column.at(state.row), width, None)
        if takes_next_row:
            store_release(self.buffers.arrived + state.row, env + 1)
        return 0

    cdef object run_single(self, int64_t env, EnvState* state, bint resets):
        """Steps or resets a gymnasium env, and returns its observation."""
        cdef Slots slot = self.buffers.slots(env)
        cdef bint ended
        backend = self.backends[env - self.first]
        if resets or not slot.acting[0]:
            clear(slot, 1)
            obs, info = self.reset_single(env, state)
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
            slot.finished[0] = not (ended and backend.life_lost)
            self.count(env, slot, 1)
            # Encoding makes a copy, so an env that reuses its arrays cannot overwrite these as it resets.
            if state.op == STEP_AND_RESET and ended:
                self.encoder.add({"final_obs": obs, "final_info": info}, 0)
            elif state.op == ROLLOUT_STEP and (ended or self.picks_infos):
                wanted = ended and (not slot.terminated[0] or backend.terminal_obs)
                finals = (np.zeros(1, np.int64), self.as_batch(obs)) if wanted else None
                self.add_rollout_payload(finals, backend.report(info, [0] if slot.finished[0] else []))
            if ended and state.op != STEP:
                obs, info = self.reset_single(env, state)
        if self.watches_infos and isinstance(info, dict) and len(<dict>info):
            if MASK in <dict>info or MASKS in <dict>info:
                backend.watch(info)
        self.add_info_payload(state, info)
        return obs

    cdef tuple reset_single(self, int64_t env, EnvState* state):
        backend = self.backends[env - self.first]
        arguments = self.reset_arguments(env, state)
        if arguments.get("seed") is not None or not backend.life_lost:
            self.scores[self.buffers.starts[env]] = self.lengths[self.buffers.starts[env]] = 0
        result = reset_result(backend.reset(**arguments))
        self.buffers.slots(env).acting[0] = True
        self.buffers.slots(env).first[0] = True
        return result

    cdef list run_batch(self, int64_t env, EnvState* state, bint resets):
        """Steps or resets a backend of several slots, and returns its observations' leaves."""
        cdef int64_t i, start = self.buffers.starts[env]
        cdef int64_t width = self.buffers.width(env)
        cdef Slots slots = self.buffers.slots(env)
        backend = self.backends[env - self.first]
        if self.in_place and self.lent_row != state.row:
            self.lend_rows(env, state.row)
        if resets:
            info = backend.reset(np.frombuffer(slots.chosen[:width], bool), **self.reset_arguments(env, state))
            clear(slots, width)
            for i in range(width):
                slots.first[i] |= slots.chosen[i]
            clear_episodes(slots.chosen, self.scores + start, self.lengths + start, width)
        else:
            actions = [self.action_leaf(env, i) for i in range(len(self.buffers.actions))]
            step = backend.step(actions, state.op == ROLLOUT_STEP)
            copy_from(step.rewards, slots.reward, width * sizeof(double))
            copy_from(step.terminated, slots.terminated, width)
            copy_from(step.truncated, slots.truncated, width)
            copy_from(step.present, slots.present, width)
            if step.life_lost is None:
                memset(slots.finished, 1, width)
            else:
                copy_from(~step.life_lost, slots.finished, width)
            self.count(env, slots, width)
            info = step.info
            if state.op == ROLLOUT_STEP:
                self.add_rollout_payload(step.finals, info)
        copy_from(backend.acting, slots.acting, width)
        self.add_info_payload(state, info)
        return backend.obs

    cdef int lend_rows(self, int64_t env, int64_t row) except -1:
        """An order that names no row takes one only after its step, so the env is lent private observations for it."""
        cdef int64_t width = self.buffers.width(env)
        cdef Slots slots = self.buffers.slots(env)
        obs = [x[row : row + width] if row >= 0 else np.zeros_like(x[:width]) for x in self.buffers.obs]
        data = self.buffers.arrays["slots"].reshape(-1)
        rewards = np.frombuffer(data, float, width, <char*>slots.reward - self.buffers.slot_bytes)
        terminated = np.frombuffer(data, bool, width, <char*>slots.terminated - self.buffers.slot_bytes)
        truncated = np.frombuffer(data, bool, width, <char*>slots.truncated - self.buffers.slot_bytes)
        self.backends[env - self.first].lend(obs, rewards, terminated, truncated)
        self.lent_row = row
        return 0

    cdef inline int count(self, int64_t env, Slots slots, int64_t width) except -1:
        """Adds a step to the slots' episodes. `finished` comes in false where an ending would only be a lost life."""
        cdef int64_t i, start = self.buffers.starts[env]
        cdef double* scores = self.scores + start
        cdef int64_t* lengths = self.lengths + start
        if self.strict:
            for i in range(width):
                if not fabs(slots.reward[i]) <= FLT_MAX and slots.present[i]:
                    fault = "is beyond float32's range" if isfinite(slots.reward[i]) else "is not finite"
                    raise Mismatch(f"its reward {fault}: {slots.reward[i]}", i)
        add_steps(slots.reward, slots.present, slots.terminated, slots.truncated, slots.finished, slots.first, scores,
                  lengths, width)
        if self.buffers.states[env].op == ROLLOUT_STEP:  # Only a rollout reads them, but it may follow other steps.
            for i in range(width):
                if slots.finished[i]:
                    self.buffers.finished[start + i] = Episode(scores[i], lengths[i])
        clear_episodes(slots.finished, scores, lengths, width)
        return 0

    cdef dict reset_arguments(self, int64_t env, EnvState* state):
        usual = {"options": {}} if state.op == RESET_WITH_NO_OPTIONS else {}
        return self.shard.reset_arguments.pop(env - self.first, usual)

    cdef int add_info_payload(self, EnvState* state, info) except -1:
        if state.op < ROLLOUT_RESET and (type(info) is not dict or info):
            if not isinstance(info, dict):
                raise Mismatch(f"its info must be a dict, got {type(info).__name__}")
            self.encoder.add(info, 0)
        return 0

    cdef int add_rollout_payload(self, finals, report) except -1:
        cdef ObsColumn column
        cdef cnp.ndarray rows
        if finals is not None:
            for column, rows in zip(self.columns, finals[1]):
                column.check(rows.data, rows.shape[0], finals[0])
        if finals is not None or report is not None:
            self.encoder.add((finals, report), 0)
        return 0

    cdef int post_payload(self, EnvState* state) except -1:
        state.payload_size = self.encoder.size
        if state.payload_size > state.payload_room:  # doubling bounds the room that is left behind
            state.payload_room = 2 * state.payload_size
            state.payload_start = fetch_add(&self.buffers.header.payloads_end, state.payload_room)
            memcpy(self.buffers.payload(state), self.encoder.data, state.payload_size)
        return 0

    cdef object leaf_of(self, obs, Py_ssize_t leaf):
        try:
            for key in <tuple>self.paths[leaf]:
                obs = obs[key]
        except (LookupError, TypeError):
            raise Mismatch(f"its observation{self.buffers.layout.ring[leaf].label} is missing") from None
        return obs

    cdef list as_batch(self, obs):
        """Returns a single env's observation as the ring's leaves, each with one row."""
        return [as_rows(leaf, [self.leaf_of(obs, i)], 1) for i, leaf in enumerate(self.buffers.layout.ring)]

    cdef object action(self, int64_t env):
        if self.action_tree == 0:
            return self.action_leaf(env, 0)
        return nest(self.action_tree, [self.action_leaf(env, i) for i in range(len(self.buffers.actions))])

    cdef object action_leaf(self, int64_t env, Py_ssize_t leaf):
        """Returns a fresh array, which the env may keep, or a numpy scalar if the action has no dimensions.

        An env that writes in place gets a view of the shared memory instead.
        """
        cdef Column column = self.buffers.actions[leaf]
        cdef int typenum = self.buffers.action_types[env * len(self.buffers.actions) + leaf]
        cdef cnp.npy_intp[64] shape
        shape[0] = self.buffers.width(env)
        memcpy(shape + 1, column.dims, (column.ndim - 1) * sizeof(cnp.npy_intp))
        if self.in_place:
            view = cnp.PyArray_SimpleNewFromData(column.ndim, shape, typenum, column.at(self.buffers.starts[env]))
            cnp.set_array_base(view, column.array)
            return view
        cdef int skipped = not self.is_batch
        cdef cnp.ndarray array = cnp.PyArray_EMPTY(column.ndim - skipped, shape + skipped, typenum, 0)
        memcpy(array.data, column.at(self.buffers.starts[env]), cnp.PyArray_NBYTES(array))
        return array if array.ndim else PyArray_ToScalar(array.data, array)


cdef class Dispatcher:
    """The parent's end. Every `envs` and `rows` is a contiguous int64 array, and no env in `envs` is busy.

    Actions and results have a row for each slot of `envs`, in order. A wait calls `check` at every tick.
    """

    cdef public Stepper local  # if the envs are in this process
    cdef public double waited
    cdef SharedBuffers buffers
    cdef cnp.ndarray own
    cdef int64_t* owner  # by env: its worker
    cdef int64_t* due  # by env: the `completed` count at which its last order is done
    cdef int64_t* submitted  # by worker
    cdef int64_t* scratch  # by worker
    cdef int64_t* env_of  # by slot
    cdef double spin

    def __init__(self, SharedBuffers buffers, double spin):
        self.buffers = buffers
        self.spin = spin
        owners = np.repeat(np.arange(buffers.workers), np.diff(buffers.arrays["bounds"]))
        envs = np.repeat(np.arange(buffers.envs), np.diff(buffers.arrays["starts"]))
        self.own = np.concatenate([owners, np.zeros(buffers.envs + 2 * buffers.workers, np.int64), envs])
        self.owner = numbers(self.own)
        self.due = self.owner + buffers.envs
        self.submitted = self.due + buffers.envs
        self.scratch = self.submitted + buffers.workers
        self.env_of = self.scratch + buffers.workers

    def submit(self, cnp.ndarray envs, cnp.ndarray rows, Op op, list actions, bint notify_each=False):
        """Orders `op` for `envs`, unless an action is bad. Without `rows`, each env takes the next free rows.

        A worker rings when it has finished all of these orders, or with `notify_each` after each of them.
        """
        cdef int64_t i, env, worker
        cdef EnvState* state
        if actions is not None:
            for i in range(len(self.buffers.actions)):
                self.write_actions(envs, i, actions[i])
        memset(self.scratch, 0, self.buffers.workers * sizeof(int64_t))
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            worker = self.owner[env]
            state = self.buffers.states + env
            state.op = op
            state.row = -1 if rows is None else numbers(rows)[i]
            state.notify = notify_each or rows is None
            self.buffers.entry(worker, self.submitted[worker])[0] = env
            self.submitted[worker] += 1
            self.scratch[worker] += 1
            self.due[env] = self.submitted[worker]
        for worker in range(self.buffers.workers):
            if self.scratch[worker]:
                self.buffers.states[self.buffers.entry(worker, self.submitted[worker] - 1)[0]].notify = True
                bell_ring(&self.buffers.lanes[worker].orders, self.scratch[worker])
        cdef double start
        if self.local is not None:
            start = now()
            self.local.drain()
            self.waited += now() - start

    cdef int write_actions(self, cnp.ndarray envs, Py_ssize_t leaf, value) except -1:
        cdef Column column = self.buffers.actions[leaf]
        cdef cnp.ndarray array = cnp.PyArray_FROM_OF(value, cnp.NPY_ARRAY_C_CONTIGUOUS)
        cdef int64_t i, env, size
        cdef int64_t count = self.buffers.count_slots(envs)
        if count == 0 and cnp.PyArray_SIZE(array) == 0:
            return 0
        if (
            array.ndim != column.ndim
            or array.shape[0] != count
            or memcmp(array.shape + 1, column.dims, (array.ndim - 1) * sizeof(cnp.npy_intp))
        ):
            wanted = (count, *self.buffers.layout.actions.leaves[leaf].shape)
            raise Mismatch(f"actions{column.name} must have shape {wanted}, got {np.shape(array)}")
        if not cnp.PyArray_ISNUMBER(array):
            raise Mismatch(f"actions{column.name} must be numbers, got {array.dtype}")
        if cnp.PyArray_ITEMSIZE(array) > column.dims[column.ndim - 1] or not cnp.PyArray_ISNOTSWAPPED(array):
            declared = self.buffers.layout.actions.leaves[leaf].dtype
            array = conform(f"actions{column.name}", array, np.shape(array), declared)
        size = cnp.PyArray_NBYTES(array) // count
        cdef char* source = array.data
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            memcpy(column.at(self.buffers.starts[env]), source, size * self.buffers.width(env))
            source += size * self.buffers.width(env)
            self.buffers.action_types[env * len(self.buffers.actions) + leaf] = cnp.PyArray_TYPE(array)
        return 0

    def free_envs(self, cnp.ndarray slots, cnp.ndarray pending):
        """Returns the envs that own `slots`, or None unless each is complete, in order, named once and idle."""
        cdef cnp.ndarray taken = cnp.PyArray_Copy(pending)
        cdef cnp.ndarray envs = empty(min(slots.shape[0], self.buffers.envs), cnp.NPY_INT64)
        cdef int64_t env, slot
        cdef int64_t i = 0
        cdef int64_t count = 0
        while i < slots.shape[0]:
            if not 0 <= numbers(slots)[i] < self.buffers.size:
                return None
            env = self.env_of[numbers(slots)[i]]
            if taken.data[env] or i + self.buffers.width(env) > slots.shape[0]:
                return None
            for slot in range(self.buffers.starts[env], self.buffers.starts[env + 1]):
                if numbers(slots)[i] != slot:
                    return None
                i += 1
            taken.data[env] = True
            numbers(envs)[count] = env
            count += 1
        return envs if count == envs.shape[0] else envs[:count]

    def slots_of(self, cnp.ndarray envs):
        cdef cnp.ndarray slots = empty(self.buffers.count_slots(envs), cnp.NPY_INT64)
        cdef int64_t* out = numbers(slots)
        cdef int64_t i, slot
        for i in range(envs.shape[0]):
            for slot in range(self.buffers.starts[numbers(envs)[i]], self.buffers.starts[numbers(envs)[i] + 1]):
                out[0] = slot
                out += 1
        return slots

    def announce_request(self, int64_t worker):
        """Tells an idle worker that a request is coming on its channel."""
        self.buffers.entry(worker, self.submitted[worker])[0] = REQUEST
        self.submitted[worker] += 1
        bell_ring(&self.buffers.lanes[worker].orders, 1)

    cdef int64_t count_late(self, cnp.ndarray envs) noexcept:
        """Counts the workers that have yet to finish the orders of `envs`, or with None any order."""
        cdef int64_t i, env
        cdef int64_t late = 0
        if envs is None:
            memcpy(self.scratch, self.submitted, self.buffers.workers * sizeof(int64_t))
        else:
            memset(self.scratch, 0, self.buffers.workers * sizeof(int64_t))
            for i in range(envs.shape[0]):
                env = numbers(envs)[i]
                self.scratch[self.owner[env]] = max(self.scratch[self.owner[env]], self.due[env])
        for i in range(self.buffers.workers):
            late += load_acquire(&self.buffers.lanes[i].completed) < self.scratch[i]
        return late

    cdef int sleep(self, uint32_t target, check, double deadline) except -1:
        cdef double start = now()
        if self.local is not None:
            self.local.drain()  # An interrupt may have left orders undone.
        elif not wait_one_tick(&self.buffers.header.results, target, self.spin, deadline) and check is not None:
            check()
        self.waited += now() - start
        return 0

    def wait(self, cnp.ndarray envs, check, timeout=None):
        """Waits for the orders of `envs`, or with None for every order. Returns False if the time runs out."""
        cdef double deadline = deadline_of(timeout)
        cdef int64_t late
        cdef uint32_t rung
        while True:
            rung = bell_count(&self.buffers.header.results)
            late = self.count_late(envs)
            if late == 0 or now() >= deadline:
                return late == 0
            # Each late worker will ring at least once more, so one wake-up serves for all of them.
            self.sleep(rung + late, check, deadline)

    def take_finished(self, cnp.ndarray busy, bint may_wait):
        """Returns the envs that are flagged `busy` and whose orders are done, and clears their flags.

        If there is none, it may wait for one, for a tick at most.
        """
        cdef list finished = []
        cdef int64_t env
        cdef uint32_t rung
        while True:
            rung = bell_count(&self.buffers.header.results)
            for env in range(self.buffers.envs):
                if busy.data[env] and load_acquire(&self.buffers.lanes[self.owner[env]].completed) >= self.due[env]:
                    busy.data[env] = False
                    finished.append(env)
            if finished or not may_wait:
                return finished
            self.sleep(rung + 1, None, INFINITY)
            may_wait = False

    def take_rows(self, int64_t start, int64_t count, check):
        """Waits for `count` rows from `start` on, and returns their envs, which all have equally many slots."""
        cdef int64_t width = self.buffers.width(0)
        cdef cnp.ndarray envs = empty(count // width, cnp.NPY_INT64)
        cdef int64_t i, late
        cdef uint32_t rung
        while True:
            rung = bell_count(&self.buffers.header.results)
            late = 0
            for i in range(envs.shape[0]):
                numbers(envs)[i] = load_acquire(self.buffers.arrived + start + i * width) - 1
                late += numbers(envs)[i] < 0
            if late == 0:
                for i in range(envs.shape[0]):
                    self.buffers.arrived[start + i * width] = 0
                return envs
            self.sleep(rung + late, check, INFINITY)

    def rewind(self, int64_t row):
        """Forgets the rows not yet taken, and makes `row` the next one to fill. Every worker must be idle."""
        memset(self.buffers.arrived, 0, self.buffers.rows * sizeof(int64_t))
        self.buffers.header.next_row = row

    def clear_lane(self, int64_t worker):
        """Empties a dead worker's lane for its replacement, and marks its envs as needing a reset."""
        cdef int64_t env
        memset(self.buffers.lanes + worker, 0, sizeof(Lane))
        self.submitted[worker] = 0
        for env in range(self.buffers.bounds[worker], self.buffers.bounds[worker + 1]):
            memset(self.buffers.states + env, 0, sizeof(EnvState))
            self.due[env] = 0

    def results(self, cnp.ndarray envs, bint views=False):
        """Return rewards, terminations, truncations, and (first position, infos) for each env that has infos.

        With `views`, an info's large arrays are not copied, and last only until the env's next order.
        """
        cdef int64_t count = self.buffers.count_slots(envs)
        cdef cnp.ndarray rewards = empty(count, cnp.NPY_FLOAT64)
        cdef cnp.ndarray terminated = empty(count, cnp.NPY_BOOL)
        cdef cnp.ndarray truncated = empty(count, cnp.NPY_BOOL)
        cdef list payloads = []
        cdef int64_t i, env, width
        cdef int64_t position = 0
        cdef Slots slots
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            if self.buffers.states[env].payload_size:
                payloads.append((position, self.buffers.read_payload(env, views)))
            slots = self.buffers.slots(env)
            width = self.buffers.width(env)
            memcpy(<double*>rewards.data + position, slots.reward, width * sizeof(double))
            memcpy(terminated.data + position, slots.terminated, width)
            memcpy(truncated.data + position, slots.truncated, width)
            position += width
        return rewards, terminated, truncated, payloads


cdef class RolloutWriter:
    """Copies the results of `envs` into one rollout's [T, B] arrays. Those envs must be idle when it is made.

    Env e's columns begin at `columns[e]`. `first` and `acting` have an extra row, for what follows the last step. Each
    of the `payloads` is (t, env, index in `episodes` of the env's first new episode, decoded payload).
    """

    cdef readonly cnp.ndarray rewards, terminated, truncated, present, first, acting
    cdef readonly list episodes, payloads
    cdef SharedBuffers buffers
    cdef cnp.ndarray columns
    cdef int64_t size

    def __init__(self, SharedBuffers buffers, int64_t length, cnp.ndarray envs, cnp.ndarray columns):
        cdef int64_t i
        self.buffers = buffers
        self.columns = columns
        self.size = buffers.count_slots(envs)
        self.rewards = np.zeros((length, self.size), np.float32)
        self.terminated = np.zeros((length, self.size), bool)
        self.truncated = np.zeros((length, self.size), bool)
        self.present = np.zeros((length, self.size), bool)
        self.first = np.empty((length + 1, self.size), bool)
        self.acting = np.empty((length + 1, self.size), bool)
        self.episodes = []
        self.payloads = []
        for i in range(envs.shape[0]):
            self.write_state(numbers(envs)[i], numbers(columns)[numbers(envs)[i]])

    cdef inline void write_state(self, int64_t env, int64_t at) noexcept:
        memcpy(self.first.data + at, self.buffers.slots(env).first, self.buffers.width(env))
        memcpy(self.acting.data + at, self.buffers.slots(env).acting, self.buffers.width(env))

    def write(self, int64_t t, cnp.ndarray envs):
        """Records the step that `envs` have just finished as step `t`."""
        cdef int64_t i, env, at
        for i in range(envs.shape[0]):
            env = numbers(envs)[i]
            if self.buffers.states[env].payload_size:
                for payload in self.buffers.read_payload(env):
                    self.payloads.append((t, env, len(self.episodes), payload))
            at = t * self.size + numbers(self.columns)[env]
            self.write_outcome(env, at)
            self.write_state(env, at + self.size)

    cdef int write_outcome(self, int64_t env, int64_t at) except -1:
        cdef Slots slots = self.buffers.slots(env)
        cdef float* rewards = <float*>self.rewards.data + at
        cdef char* terminated = self.terminated.data + at
        cdef char* truncated = self.truncated.data + at
        cdef int64_t start = self.buffers.starts[env]
        cdef int64_t i
        cdef Episode episode
        memcpy(self.present.data + at, slots.present, self.buffers.width(env))
        for i in range(self.buffers.width(env)):
            if not slots.present[i]:
                continue
            if fabs(slots.reward[i]) > FLT_MAX and isfinite(slots.reward[i]):
                raise Mismatch(f"a reward of env {start + i} is beyond float32's range: {slots.reward[i]}")
            rewards[i] = slots.reward[i]
            if slots.terminated[i] or slots.truncated[i]:
                terminated[i] = slots.terminated[i]
                truncated[i] = not slots.terminated[i]
            if slots.finished[i]:
                episode = self.buffers.finished[start + i]
                self.episodes.append({"return": episode.score, "length": episode.length, "env": start + i})
        return 0
