from numpy import ndarray

class Loss:
    def __init__(
        self,
        old_log_probs: ndarray,
        advantages: ndarray,
        clip: float,
        entropy_weight: float,
        weight: float,
        sums: ndarray,
    ) -> None: ...
    def categorical(
        self, index: ndarray, outputs: ndarray, actions: ndarray, counts: ndarray, grad: ndarray
    ) -> None: ...
    def gaussian(
        self,
        index: ndarray,
        outputs: ndarray,
        actions: ndarray,
        log_std: ndarray,
        bound_weights: ndarray,
        grad: ndarray,
        log_std_grad: ndarray,
    ) -> None: ...

def add_shortfall(
    log_probs: ndarray, counts: ndarray, floor: float, illegal: float, weight: float, grad: ndarray
) -> None: ...
