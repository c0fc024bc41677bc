"""The check that a network can take an observation: floats fit in float32, and categories are in their space."""

from libc.float cimport FLT_MAX
from libc.math cimport fabs, fabsf, fabsl
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

import numpy as np

from asyncrl.sampler.backends.masks import SlotMismatch

cnp.import_array()

cdef enum:
    ANYTHING, FINITE, SIGNED, UNSIGNED
    HALF_EXPONENT = 0x7C00  # all set in float16's infinity and NaN


cdef inline bint fits_float32(const char* at, Py_ssize_t width) noexcept:
    if width == 4:
        return fabsf((<float*>at)[0]) <= FLT_MAX
    if width == 8:
        return fabs((<double*>at)[0]) <= FLT_MAX
    if width == 2:
        return (<uint16_t*>at)[0] & HALF_EXPONENT != HALF_EXPONENT
    return fabsl((<long double*>at)[0]) <= FLT_MAX


cdef inline long double integer(const char* at, Py_ssize_t width, bint is_signed) noexcept:
    """A long double holds every integer of 64 bits, signed or not."""
    if width == 8:
        return <long double>(<int64_t*>at)[0] if is_signed else <long double>(<uint64_t*>at)[0]
    if width == 4:
        return <long double>(<int32_t*>at)[0] if is_signed else <long double>(<uint32_t*>at)[0]
    if width == 2:
        return <long double>(<int16_t*>at)[0] if is_signed else <long double>(<uint16_t*>at)[0]
    return <long double>(<int8_t*>at)[0] if is_signed else <long double>(<uint8_t*>at)[0]


cdef class ObsColumn(Column):
    """One leaf's array of the ring. Without `strict`, every value passes."""

    def __init__(self, cnp.ndarray array not None, leaf, bint strict):
        super().__init__(array, f"its observation{leaf.label}")
        self.leaf = leaf
        if strict and leaf.dtype.kind == "f":
            self.rule = FINITE
        elif strict and leaf.kind in ("Discrete", "MultiDiscrete"):
            self.rule = SIGNED if leaf.dtype.kind == "i" else UNSIGNED
            self.low, self.high = [bound.astype(np.longdouble) for bound in leaf.bounds()]

    cdef Py_ssize_t first_invalid(self, const char* data, Py_ssize_t count) noexcept:
        """The index of an element among `count` rows, or -1."""
        cdef Py_ssize_t i
        cdef Py_ssize_t width = cnp.PyArray_ITEMSIZE(self.array)
        cdef Py_ssize_t size = self.row_bytes // width
        cdef long double value
        cdef int invalid = 0
        if self.rule == FINITE and width == 4:  # with no early exit, the usual case is vectorised
            for i in range(count * size):
                invalid |= not fits_float32(data + 4 * i, 4)
            if not invalid:
                return -1
        for i in range(count * size):
            if self.rule == FINITE:
                invalid = not fits_float32(data + i * width, width)
            else:
                value = integer(data + i * width, width, self.rule == SIGNED)
                invalid = not (&self.low[0])[i % size] <= value <= (&self.high[0])[i % size]
            if invalid:
                return i
        return -1

    cdef int check(self, const char* data, Py_ssize_t count, object slots) except -1:
        """`data` is `count` rows, which belong to the backend's `slots`, or with None to its first ones."""
        cdef Py_ssize_t index = -1 if self.rule == ANYTHING else self.first_invalid(data, count)
        if index < 0:
            return 0
        row, element = divmod(index, self.leaf.size)
        value = np.frombuffer(data[: count * self.row_bytes], self.leaf.dtype)[index]
        if self.rule != FINITE:
            low, high = self.leaf.bounds()
            fault = f"is {value}, outside its space's {low[element]} to {high[element]}"
        else:
            fault = f"is beyond float32's range: {value!s}" if np.isfinite(value) else f"is not finite: {value}"
        raise SlotMismatch(f"{self.name} {fault}", row if slots is None else int(slots[row]))
