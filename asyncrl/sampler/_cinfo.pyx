"""Infos as bytes in shared memory. Each value is a tag, a number and a body, so keys may come, go and change type.

Numbers, arrays, strings and the containers that hold them are copied as they are. Only other objects are pickled.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.string cimport memcpy

import pickle

import numpy as np

from asyncrl.core.processes.child import dumps

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_ToScalar(void*, cnp.ndarray)

cdef enum:
    NONE, BOOL, INT, FLOAT, STR, DICT, TUPLE, LIST, SCALAR, ARRAY, OBJECTS, PICKLED
    MAX_DEPTH = 16  # deeper values, and so cycles, are left to pickle

cdef object ndarray = np.ndarray, number_types = (np.number, np.bool_)


cdef inline bint is_row_of_objects(cnp.ndarray array) noexcept:
    return array.ndim == 1 and cnp.PyArray_TYPE(array) == cnp.NPY_OBJECT


cdef enum:
    LEAST_VIEWED = 256  # An array with fewer items is copied as soon as a view is made.


cdef class Encoder:
    """Writes straight into the memory that it is lent, and moves to its `own` if that proves too small."""

    def __dealloc__(self):
        PyMem_Free(self.own)

    cdef void begin(self, char* data, Py_ssize_t room) noexcept:
        self.data, self.room, self.size = data, room, 0

    cdef int raw(self, const void* source, Py_ssize_t size) except -1:
        cdef char* larger
        if self.size + size > self.room:
            larger = <char*>PyMem_Malloc(2 * (self.size + size))
            if larger == NULL:
                raise MemoryError()
            memcpy(larger, self.data, self.size)
            PyMem_Free(self.own)
            self.own, self.data, self.room = larger, larger, 2 * (self.size + size)
        memcpy(self.data + self.size, source, size)
        self.size += size
        return 0

    cdef int head(self, char tag, long number) except -1:
        self.raw(&tag, 1)
        return self.raw(&number, sizeof(long))

    cdef int add(self, object value, int depth) except -1:
        cdef cnp.ndarray array
        cdef bytes body
        cdef double real
        cdef long ndim
        kind = type(value)
        if value is None:
            return self.head(NONE, 0)
        if kind is bool:
            return self.head(BOOL, value)
        if kind is int and -(1 << 63) <= value < (1 << 63):
            return self.head(INT, value)
        if kind is float:
            real = value
            self.head(FLOAT, 0)
            return self.raw(&real, sizeof(double))
        if isinstance(value, dict) and depth < MAX_DEPTH:
            self.head(DICT, len(value))
            for key, item in value.items():
                self.add(key, depth + 1)
                self.add(item, depth + 1)
            return 0
        if (kind is tuple or kind is list or (kind is ndarray and is_row_of_objects(value))) and depth < MAX_DEPTH:
            self.head(TUPLE if kind is tuple else LIST if kind is list else OBJECTS, len(value))
            for item in value:
                self.add(item, depth + 1)
            return 0
        if kind is ndarray or isinstance(value, number_types):
            array = cnp.PyArray_FROM_OF(value, cnp.NPY_ARRAY_C_CONTIGUOUS)
            if cnp.PyArray_ISNUMBER(array) and cnp.PyArray_ISNOTSWAPPED(array):
                self.head(ARRAY if kind is ndarray else SCALAR, cnp.PyArray_TYPE(array))
                ndim = array.ndim
                self.raw(&ndim, sizeof(long))
                self.raw(array.shape, ndim * sizeof(cnp.npy_intp))
                return self.raw(array.data, cnp.PyArray_NBYTES(array))
        body = (<str>value).encode("utf-8", "surrogatepass") if kind is str else dumps(value)
        self.head(STR if kind is str else PICKLED, len(body))
        return self.raw(<char*>body, len(body))


cdef inline const char* take(const char** at, Py_ssize_t size) noexcept:
    at[0] += size
    return at[0] - size


cdef object decode(const char** at, object owner=None):
    """Given the `owner` of the memory, a large array that lies in nothing but dicts is a view of that."""
    cdef char tag = take(at, 1)[0]
    cdef long number, ndim
    cdef double real
    cdef cnp.npy_intp[64] shape
    cdef cnp.ndarray array
    memcpy(&number, take(at, sizeof(long)), sizeof(long))
    if tag == NONE:
        return None
    if tag == BOOL:
        return number != 0
    if tag == INT:
        return number
    if tag == FLOAT:
        memcpy(&real, take(at, sizeof(double)), sizeof(double))
        return real
    if tag == STR:
        return PyUnicode_DecodeUTF8(take(at, number), number, "surrogatepass")
    if tag == PICKLED:
        return pickle.loads(take(at, number)[:number])
    if tag == DICT:
        result = {}
        for _ in range(number):
            key = decode(at)
            result[key] = decode(at, owner)
        return result
    if tag == TUPLE or tag == LIST or tag == OBJECTS:
        items = [decode(at) for _ in range(number)]
        return tuple(items) if tag == TUPLE else items if tag == LIST else np.fromiter(items, object, number)
    memcpy(&ndim, take(at, sizeof(long)), sizeof(long))
    memcpy(shape, take(at, ndim * sizeof(cnp.npy_intp)), ndim * sizeof(cnp.npy_intp))
    if owner is not None and cnp.PyArray_MultiplyList(shape, ndim) >= LEAST_VIEWED:
        array = cnp.PyArray_SimpleNewFromData(ndim, shape, number, <void*>at[0])
        cnp.set_array_base(array, owner)
        take(at, cnp.PyArray_NBYTES(array))
        return array
    array = cnp.PyArray_EMPTY(ndim, shape, number, 0)
    memcpy(array.data, take(at, cnp.PyArray_NBYTES(array)), cnp.PyArray_NBYTES(array))
    return array if tag == ARRAY else PyArray_ToScalar(array.data, array)


cdef list decode_all(const char* at, Py_ssize_t size, object owner):
    cdef const char* end = at + size
    cdef list values = []
    while at < end:
        values.append(decode(&at, owner))
    return values


def batch_infos(list payloads, add_info):
    """Builds gymnasium's batched info from (position, infos) pairs in order, with its `_add_info` as `add_info`.

    That method is slow, so it is given only nested dicts and the first value of each key, which fixes the dtype.
    """
    cdef dict batch = {}, masks = {}
    for position, infos in payloads:
        for info in infos:
            for key, value in info.items():
                if key in masks and not isinstance(value, dict):
                    batch[key][position] = value
                    masks[key][position] = True
                else:
                    add_info(batch, {key: value}, position)
                    masks[key] = batch[f"_{key}"]
    return batch


def join_infos(list parts, Py_ssize_t size):
    """Joins (slice, batched info) pairs into one info of `size` rows. Rows that lack a key hold 0 or None."""
    joined = {}
    for key in {key: None for _, info in parts for key in info}:
        found = [(span, info[key]) for span, info in parts if key in info]
        if isinstance(found[0][1], dict):
            joined[key] = join_infos(found, size)
            continue
        found = [(span, as_batch(value, span.stop - span.start)) for span, value in found]
        dtype = np.result_type(*[value for _, value in found])
        is_whole = sum([len(value) for _, value in found]) == size
        joined[key] = (np.empty if is_whole or dtype == object else np.zeros)((size, *found[0][1].shape[1:]), dtype)
        for span, value in found:
            joined[key][span] = value
    return joined


cdef object as_batch(value, Py_ssize_t count):
    """Gives a value `count` rows. One that lacks a row for each env describes the whole batch, and is repeated."""
    if isinstance(value, ndarray) and value.shape[:1] == (count,):
        return value
    if isinstance(value, (int, float, ndarray, *number_types)):
        return np.broadcast_to(value, (count, *np.shape(value)))
    return np.fromiter(value if isinstance(value, (list, tuple)) and len(value) == count else [value] * count, object)
