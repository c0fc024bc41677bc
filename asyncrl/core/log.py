"""What a run tells of itself, apart from warnings. It goes through `logging`, and is shown only when asked for."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("asyncrl")


@contextmanager
def shown(level: int) -> Iterator[None]:
    """Print the messages of this level and above to standard error meanwhile."""
    handler, before = logging.StreamHandler(sys.stderr), (logger.level, logger.propagate)
    handler.setFormatter(logging.Formatter("asyncrl: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
