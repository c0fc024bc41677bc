from numpy import ndarray

def increment(count: ndarray, by: int = 1) -> int: ...
def squared_norm(grad: ndarray) -> float: ...
def rmsprop(
    weight: ndarray, square: ndarray, grad: ndarray, scale: float, lr: float, alpha: float, unbias: float, eps: float
) -> None: ...
def adam(
    weight: ndarray,
    mean: ndarray,
    square: ndarray,
    grad: ndarray,
    scale: float,
    lr: float,
    beta1: float,
    beta2: float,
    unbias: float,
    eps: float,
) -> None: ...
def decay(weight: ndarray, rate: ndarray, lr: float) -> None: ...
