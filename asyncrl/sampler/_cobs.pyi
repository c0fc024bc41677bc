import numpy as np

from asyncrl.core._ccolumn import Column
from asyncrl.core.spaces import Leaf

class ObsColumn(Column):
    def __init__(self, array: np.ndarray, leaf: Leaf, strict: bool) -> None: ...
