"""Noticing that a module has been changed, cheaply enough to ask before every pass."""

from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.object cimport PyObject


def hooks_of(module):
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


cdef list members_of(list registries):
    cdef list members = []
    cdef Py_ssize_t position
    cdef PyObject* value
    for registry in registries:
        position = 0
        while PyDict_Next(registry, &position, NULL, &value):
            members.append(<object>value)
    return members


cdef class Watch:
    """Remembers what lies below some modules: the layers, their hooks, and where the memory of `tensors` is.

    Writing into a tensor is no change. The `roots` themselves are not kept alive, so one of them may own the watch.
    """

    cdef list modules, types, registries, members, dicts, lengths, tensors, addresses, layouts

    def __init__(self, roots, tensors):
        roots = list(roots)
        self.modules = [module for root in roots for child in root.children() for module in child.modules()]
        self.types = [type(module) for module in self.modules]
        registries = [each for module in roots + self.modules for each in (module._modules, module._parameters)]
        self.registries = [each for each in registries if each and isinstance(each, dict)]  # A script's are no dicts.
        self.members = members_of(self.registries)
        others = [each for module in self.modules for each in (module.__dict__, *hooks_of(module))]
        self.dicts = [each for each in registries + others if isinstance(each, dict)]
        self.lengths = [len(each) for each in self.dicts]
        self.tensors = list(tensors)
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.layouts = [(tensor.shape, tensor.stride()) for tensor in self.tensors]

    def changed(self):
        cdef Py_ssize_t i
        for i in range(len(self.dicts)):
            if PyDict_Size(self.dicts[i]) != <Py_ssize_t>self.lengths[i]:
                return True
        for i in range(len(self.modules)):
            if type(self.modules[i]) is not self.types[i]:
                return True
        cdef list members = members_of(self.registries)
        for i in range(len(members)):
            if members[i] is not self.members[i]:
                return True
        for i in range(len(self.tensors)):
            tensor = self.tensors[i]
            if tensor.data_ptr() != self.addresses[i] or (tensor.shape, tensor.stride()) != self.layouts[i]:
                return True
        return False
