"""One agent step of an Atari game: the emulator's frames, then grey-scale, max-pool, resize and stack."""

cimport numpy as cnp
from libc.stdint cimport int16_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

import numpy as np

cnp.import_array()

cdef extern from "asyncrl/sampler/screen.h":
    enum: WIDTH

    ctypedef struct Axis:
        int size, taps
        int64_t* first
        float* weights

    bint to_grey(uint8_t*, uint8_t*, uint8_t*, uint8_t*, int, int16_t*)
    void pool_and_resize(uint8_t*, uint8_t*, uint8_t*, Axis, Axis, uint8_t*)


cdef inline uint8_t* pixels(cnp.ndarray array, int index) noexcept:
    return <uint8_t*>array.data + index * array.strides[0]


cdef Axis axis(cnp.ndarray first, cnp.ndarray weights):
    return Axis(weights.shape[0], weights.shape[1], <int64_t*>first.data, <float*>weights.data)


cdef class Frames:
    """Steps the emulator and keeps the frame stack. `rows` and `columns` come from `area_weights`."""

    cdef object ale, act, get_screen, game_over, tables
    cdef cnp.ndarray screen, seen, grey, changed, palette, frame, history
    cdef list stacks
    cdef Axis rows, columns
    cdef int stack, newest

    def __init__(self, ale, rows, columns, int stack):
        height, width = ale.getScreenDims()
        assert width == WIDTH
        self.ale, self.act, self.get_screen, self.game_over = ale, ale.act, ale.getScreen, ale.game_over
        self.tables, self.stack = (rows, columns), stack
        self.rows, self.columns = axis(rows[0], rows[1]), axis(columns[0], columns[1])
        self.screen = np.zeros((height, width), np.uint8)
        self.seen = np.zeros((2, height, width), np.uint8)  # colour 0 is black, so `grey` starts out correct
        self.grey = np.zeros((2, height, width), np.uint8)
        self.changed = np.ones(height, np.uint8)
        self.palette = np.full(256, -1, np.int16)
        self.frame = np.zeros((self.rows.size, self.columns.size), np.uint8)
        # Each frame is kept twice, `stack` apart, so that the newest frames are always one contiguous block.
        self.history = np.zeros((2 * stack, self.rows.size, self.columns.size), np.uint8)
        self.stacks = [self.history[index + 1 : index + 1 + stack] for index in range(stack)]

    @property
    def obs(self):
        return self.stacks[self.newest]

    def step(self, action, int skip):
        """Repeats an emulator action, stopping if the game ends, and returns the reward."""
        cdef double reward = 0
        cdef int index
        for index in range(skip):
            reward += self.act(action)
            if index == skip - 1:
                self.grab(1)
            elif self.game_over():
                self.grab(0)
                self.grab(1)
                break
            elif index == skip - 2:
                self.grab(0)
        if skip == 1:
            self.grab(0)
        self.push(1)
        return reward

    def restart(self):
        """Fills the stack with the present screen."""
        self.grab(0)
        self.grab(1)
        self.push(self.stack)

    cdef grab(self, int slot):
        self.get_screen(self.screen)
        while not to_grey(pixels(self.screen, 0), pixels(self.seen, slot), pixels(self.grey, slot),
                          pixels(self.changed, 0), self.screen.shape[0], <int16_t*>self.palette.data):
            self.palette[self.screen] = self.ale.getScreenGrayscale()  # slow, but only for a new colour

    cdef void push(self, int times) noexcept:
        cdef size_t size = self.rows.size * self.columns.size
        pool_and_resize(pixels(self.grey, 0), pixels(self.grey, 1), pixels(self.changed, 0),
                        self.rows, self.columns, pixels(self.frame, 0))
        memset(self.changed.data, 0, self.changed.shape[0])
        for _ in range(times):
            self.newest = (self.newest + 1) % self.stack
            memcpy(pixels(self.history, self.newest), self.frame.data, size)
            memcpy(pixels(self.history, self.newest + self.stack), self.frame.data, size)
