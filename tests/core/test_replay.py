from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import ReplayMemory, WorkerError, Workers


def frames(newest, stack):
    return np.arange(newest - stack + 1, newest + 1)[:, None] * np.ones(3, int)


@given(
    endings=st.lists(st.sampled_from(["", "", "", "", "terminated", "truncated", "gap"]), min_size=8, max_size=90),
    stack=st.integers(1, 4),
    n_step=st.integers(1, 4),
    capacity=st.sampled_from([16, 23, 600]),
)
def test_samples_equal_the_n_step_transitions_that_were_added(endings, stack, n_step, capacity):
    endings[-1] = "truncated"
    numbers = np.cumsum([100, *(100 if ending else 1 for ending in endings)])
    expected = {}
    for t in range(len(endings)):
        end = next(k for k in range(t, t + n_step) if endings[k] or k == t + n_step - 1)
        reward = sum(0.5 ** (k - t) * k for k in range(t, end + 1))
        expected[t] = numbers[t], reward, (endings[end] != "terminated") * 0.5 ** (end + 1 - t), numbers[end] + 1
    with ReplayMemory(capacity, obs=((stack, 3), int), stack=stack, n_step=n_step, gamma=0.5, seed=0) as memory:
        for t, ending in enumerate(endings):
            obs, following = frames(numbers[t], stack), frames(numbers[t] + 1, stack)
            memory.add(obs, t, t, following, ending == "terminated", ending == "truncated")
        batch = memory.sample(3000)
        assert set(batch["action"]) == set(range(len(endings) - len(memory), len(endings)))
        assert capacity < 600 or len(memory) == len(endings)
    for row in np.unique(batch["action"], return_index=True)[1]:
        number, reward, discount, following = expected[batch["action"][row]]
        assert (batch["reward"][row], batch["discount"][row], batch["weight"][row]) == (reward, discount, 1)
        assert (batch["obs"][row] == frames(number, stack)).all()
        assert (batch["next_obs"][row] == frames(following, stack)).all()


def test_no_row_mixes_two_transitions_while_writers_lap_the_reader():
    def write(rank):
        for n in range(rank, 10**9, 2):
            stacks = (np.arange(n - 2, n + 4, 2)[:, None] * np.ones(2000, int))[[[0, 1], [1, 2]]]
            memory.add(stacks[0], n, n % 1000, stacks[1], False, False, streams=rank)

    with ReplayMemory(24, obs=((2, 2000), int), streams=2, stack=2, n_step=2, gamma=1, alpha=1) as memory:
        seen = set()
        with Workers(write, count=2):
            while len(seen) < 3000:
                batch = memory.sample(16)
                n = batch["action"]
                assert (batch["obs"] == (n[:, None] + [-2, 0])[..., None]).all()
                assert (batch["next_obs"] == (n[:, None] + [2, 4])[..., None]).all()
                assert (batch["reward"] == n % 1000 + (n + 2) % 1000).all()
                memory.update_priorities(batch["index"], 1.0 + n % 5)
                seen.update(n)


def test_frequencies_and_weights_follow_the_priorities():
    count, draws = 200, 200_000
    priorities = np.random.default_rng(0).uniform(0.1, 20, count)
    with ReplayMemory(1000, obs={"n": ((), "i2"), "x": ((2,), "f8")}, alpha=0.6, seed=1) as memory:
        for n in range(count):
            memory.add({"n": n, "x": [n, n]}, n, 0, {"n": n + 1, "x": [n + 1] * 2}, False, False)
        batch = memory.sample(5000)
        memory.update_priorities(batch["index"], priorities[batch["action"]])
        batch = memory.sample(draws, beta=0.5)
        chances = priorities**0.6 / (priorities**0.6).sum()
        chi_square = ((np.bincount(batch["action"]) - draws * chances) ** 2 / (draws * chances)).sum()
        assert 140 < chi_square < 270  # 199 degrees of freedom: each tail is below 0.1%
        np.testing.assert_allclose(batch["weight"], (chances.min() / chances[batch["obs"]["n"]]) ** 0.5, rtol=1e-4)
        memory.add({"n": 0, "x": [0, 0]}, count, 0, {"n": 0, "x": [0, 0]}, True, False)
        assert np.mean(memory.sample(draws)["action"] == count) == pytest.approx(chances.max(), rel=0.1)


def test_a_late_priority_does_not_reach_the_rows_new_transition():
    with ReplayMemory(10, obs=((), int), alpha=1, seed=0) as memory:
        memory.add(0, 0, 0, 1, False, False)
        stale = memory.sample(1)["index"]
        for n in range(1, 15):
            memory.add(n, 0, 0, n + 1, False, False)
        memory.update_priorities(stale, [1000])
        assert (memory.sample(100)["weight"] == 1).all()


def test_each_frame_is_stored_once():
    with ReplayMemory(4096, obs=((4, 84, 84), "uint8"), stack=4, streams=16) as memory:
        assert 84 * 84 < memory.nbytes / 4096 < 7200


def test_bad_input_and_an_empty_memory():
    with ReplayMemory(100, obs=((2,), int), stack=2) as memory:
        with pytest.raises(ValueError, match=r"next_obs\[:-1\] must equal obs\[1:\]"):
            memory.add([0, 1], 0, 0, [5, 6], False, False)
        with pytest.raises(ValueError, match="finite"):
            memory.add([0, 1], 0, np.nan, [1, 2], False, False)
        with pytest.raises(ValueError, match="streams"):
            memory.add([0, 1], 0, 0, [1, 2], False, False, streams=1)
        with pytest.raises(ValueError, match="priorities"):
            memory.update_priorities([0], [np.nan])
        with pytest.raises(ValueError, match=r"reward .* too large"):
            memory.add([0, 1], 0, 1e39, [1, 2], False, False)
        for options in ({"beta": np.nan}, {"beta": -1}, {"beta": np.inf}, {"timeout": np.nan}):
            with pytest.raises(ValueError, match=next(iter(options))):
                memory.sample(1, **{"timeout": 0, **options})
        with pytest.raises(TimeoutError):
            memory.sample(1, timeout=0.02)
        with Workers(lambda rank: 1 / 0), pytest.raises(WorkerError):
            memory.sample(1)


@pytest.mark.parametrize("streams", [None, []])
def test_an_empty_batch_adds_nothing_but_is_still_checked(streams):
    with ReplayMemory(100, obs=((2,), int), action={"a": ((3,), "f4")}, streams=2) as memory:
        for obs in ([], np.zeros((0, 2))):
            memory.add(obs, {"a": []}, [], obs, [], [], streams=streams)
        memory.update_priorities([], [])
        with pytest.raises(ValueError, match="obs has shape"):
            memory.add([[0, 1]], {"a": []}, [], [], [], [], streams=streams)
        assert len(memory) == 0


def test_threads_may_add_and_sample_at_once():
    def use(thread):
        for n in range(thread, 900, 3):
            memory.add(np.full(2000, n), n, n, np.full(2000, -n), True, False)
            batch = memory.sample(4)
            assert (batch["action"] == batch["obs"].T).all() and (-batch["reward"] == batch["next_obs"].T).all()

    with ReplayMemory(2000, obs=((2000,), "f4")) as memory, ThreadPoolExecutor() as threads:
        list(threads.map(use, range(3)))
        assert len(memory) == 900
