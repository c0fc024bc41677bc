from numpy import ndarray

def link(
    newest: ndarray,
    ended: ndarray,
    present: ndarray,
    first: ndarray,
    endings: ndarray,
    slots: ndarray,
    stops: ndarray,
    next_id: int,
) -> tuple[ndarray, ndarray]: ...
def look_ahead(
    following: ndarray, endings: ndarray, rewards: ndarray, ids: ndarray, most: int
) -> tuple[ndarray, ndarray, ndarray]: ...
