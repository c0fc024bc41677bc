# cython: boundscheck=False, wraparound=False
"""The loops that follow a timeline's links. The step with id i is in row i % rows."""

from libc.stdint cimport int8_t, int64_t, uint8_t

import numpy as np

cdef enum:
    CONTINUES = 0  # Both are as in timeline.py.
    NONE = -1


def link(int64_t[::1] newest, uint8_t[::1] ended, const uint8_t[:, :] present, const uint8_t[:, :] first,
         const int8_t[:, :] endings, const int64_t[:] slots, const int64_t[:] stops, int64_t next_id):
    """Give the present steps of a [T, B] rollout ids from `next_id` on. Return their places, and the steps before them.

    The columns up to each of the `stops` have no slot twice, so a step's id is always above its forerunner's. `newest`
    has each slot's last step, and `ended` says whether that ended an episode. Both are moved on.
    """
    cdef int64_t[::1] places = np.empty(np.count_nonzero(present), np.int64)
    cdef int64_t[::1] previous = np.empty(places.shape[0], np.int64)
    cdef Py_ssize_t span, t, column, slot, count = 0
    for span in range(stops.shape[0]):
        for t in range(present.shape[0]):
            for column in range(stops[span - 1] if span else 0, stops[span]):
                slot = slots[column]
                if first[t, column] and not ended[slot]:  # The env was reset in between.
                    newest[slot] = NONE
                if present[t, column]:
                    places[count] = t * present.shape[1] + column
                    previous[count] = newest[slot]
                    newest[slot] = next_id + count
                    ended[slot] = endings[t, column] != CONTINUES
                    count += 1
    return places.base, previous.base


def look_ahead(const int64_t[::1] following, const int8_t[::1] endings, const float[::1] rewards,
               const int64_t[::1] ids, Py_ssize_t most):
    """Follow each of N steps for up to `most` steps, itself included, as far as its episode has got.

    Return the [N] last steps, the [N] numbers of steps, and their [most, N] rewards, padded with zeros.
    """
    cdef int64_t[::1] last = np.array(ids)
    cdef int64_t[::1] lengths = np.zeros(len(ids), np.int64)
    cdef float[:, ::1] found = np.zeros((most, len(ids)), np.float32)
    cdef int64_t[::1] rows = np.remainder(ids, len(rewards))
    cdef Py_ssize_t i, k, row
    for k in range(most):  # In this order, the cache misses of different steps overlap.
        for i in range(ids.shape[0]):
            row = rows[i]
            if row == NONE:
                continue
            found[k, i] = rewards[row]
            lengths[i] = k + 1
            if k + 1 < most and endings[row] == CONTINUES and following[row] != NONE:
                row += following[row] - last[i]
                last[i] = following[rows[i]]
                rows[i] = row if row < rewards.shape[0] else row - rewards.shape[0]
            else:
                rows[i] = NONE
    return last.base, lengths.base, found.base
