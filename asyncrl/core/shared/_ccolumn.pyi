import numpy as np

class Column:
    array: np.ndarray
    name: str
    def __init__(self, array: np.ndarray, name: str) -> None: ...
