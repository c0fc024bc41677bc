from collections.abc import Callable
from typing import Any

def batch_infos(notes: list[tuple[int, list[Any]]], add_info: Callable[..., object]) -> dict[str, Any]: ...
