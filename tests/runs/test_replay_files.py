"""Dividing saved replay memories anew."""

import signal

import numpy as np
import pytest
import torch
from parts import algorithm

from asyncrl.core.processes.signals import Signals
from asyncrl.learning.timeline import Columns
from asyncrl.runs.replay_files import divided

pytestmark = pytest.mark.quick
SETTINGS = {"replay_size": 50, "replay_start": 1, "n_step": 2, "gamma": 0.5, "batch_size": 2000, "replay_ratio": 2000}


def saved(start, count):
    """Step n goes from the observation n to n + 1 and pays n. The memory has come round if there are over 50."""
    replay = algorithm("dqn", **SETTINGS).replay
    replay.begin()
    for first in range(start, start + count, 10):
        n = np.arange(first, first + 10, dtype=np.float32)
        replay.add([n[:, None].repeat(3, 1)], np.zeros((10, 1), int), n, [n[:, None].repeat(3, 1) + 1], n % 5 == 4)
    return replay.state()


@pytest.mark.parametrize("bounds", [(0, 1), (0, 2, 3), (0, 1, 2, 3, 4)])
def test_the_parts_hold_every_step_once_with_its_own_observations_and_successor(bounds):
    seen = []
    for part in divided([saved(0, 70), saved(100, 30)], bounds):
        replay = algorithm("dqn", **SETTINGS | {"replay_size": 100}).replay
        replay.restore(part)
        replay.begin()
        replay.count(1, 0)
        batch = next(replay.batches())
        n, is_long = batch.obs[0][:, 0], batch.rewards != batch.obs[0][:, 0]
        assert torch.equal(batch.rewards[is_long], (1.5 * n + 0.5)[is_long]) and is_long.any()
        goes_on = batch.discounts > 0
        assert torch.equal(batch.next_obs[0][goes_on, 0], (n + 1 + is_long)[goes_on])
        seen += n.unique().tolist()
    assert sorted(seen) == [*range(20, 70), *range(100, 130)]


def test_a_signal_never_leaves_a_memory_half_written(monkeypatch):
    def append(table, values, original=Columns.append):
        original(table, values)
        signal.raise_signal(signal.SIGINT)

    replay = algorithm("dqn", **SETTINGS).replay
    replay.begin()
    monkeypatch.setattr(Columns, "append", append)
    with pytest.raises(KeyboardInterrupt), Signals():
        replay.add([np.ones((1, 3))], [[1]], [1.0], [np.ones((1, 3))], [False])
    state = replay.state()
    assert state["counts"].tolist() == [0, 1, 2] and state["records/actions"].tolist() == [[1]]
    assert state["frames/obs[0]"].untyped_storage().nbytes() == 2 * 3 * 4  # Nor is more written than it holds.
