"""A replay memory whose observations and actions stay on the device, if they fit there.

The core's `ReplayMemory` keeps the books: it holds only each observation's *address*, and gives n-step returns and
priorities. An address is `(position·slots + slot)·stack + age`, where the age counts the episode's earlier frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.batch import Batch
from asyncrl.algos.placement import Device
from asyncrl.core.fields import setting
from asyncrl.core.replay import ReplayMemory
from asyncrl.core.segment import require_memory
from asyncrl.nets.encoders import Obs
from asyncrl.nets.normalizers import RewardNormalizer

SPARE_ROWS = 16  # so that a frame outlives every address of it
MOST_DRAWN = 1 << 20  # transitions in one draw


@dataclass(frozen=True)
class ReplayConfig:
    replay_size: int = setting(100_000, "the memory's capacity", 1)
    replay_start: int = setting(1_000, "the steps before learning starts", 1)
    replay_ratio: float = setting(
        8.0, "transitions sampled for each one collected. The faster side waits", 0, 10_000, above=True
    )
    batch_size: int = setting(128, "transitions in an update", 1, 1_000_000)
    n_step: int = setting(3, "the rewards in a target", 1, 1000)
    priority_alpha: float = setting(0.0, "samples in proportion to priority to this power; 0 is uniform", 0, 1)
    priority_beta: float = setting(0.4, "the importance weights' power, which rises to 1 at `steps`", 0, 1)
    save_replay: bool = setting(False, "saves the memory as the run ends, so that it resumes with its data")


class Transitions(NamedTuple):
    """N samples. The target for one is `rewards + discounts·value(next_obs)`.

    Attributes:
        obs: the leaves of the raw observations, and then the action mask if there is one.
        actions: [N, K], raw.
        rewards: [N], the discounted sum of `n_step` of them.
        discounts: [N]: gamma to the power of those steps, or 0 after a termination.
        next_obs: that many steps on; at a truncation, the true last observation.
        weights: [N] importance weights, all 1 unless the replay is prioritised.
    """

    obs: Obs
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_obs: Obs
    weights: Tensor


class Outcomes(Protocol):
    """A rollout's [T, B] arrays, which the host has."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    first: np.ndarray
    present: np.ndarray


class Replay:
    """From `Context.replay`. `batches` and `update_priorities` are for algorithms; the run adds each rollout."""

    def __init__(self, config: ReplayConfig, gamma: float, stack: int, normalizer: RewardNormalizer) -> None:
        self._config = config
        self._gamma = gamma
        self._stack = stack
        self._normalizer = normalizer
        self._stores: list[Tensor] = []  # each leaf's frames, and then the actions
        self._saved: dict[str, Tensor] = {}  # restored, and waiting for the stores to be made
        self._steps = 0.0  # that each rank has collected since learning started
        self._sampled = 0
        self._beta = config.priority_beta
        self._drawn = np.zeros(0, np.int64)
        self._errors: list[tuple[np.ndarray, Tensor]] = []

    def start(self, device: Device, slots: int, rollout: int, seed: int) -> None:
        config = self._config
        self._device = device
        self._slots = slots
        self._wanted = float(max(config.replay_start, (config.n_step + 1) * slots))  # steps, before learning starts
        address = (), "int64"
        self._memory = ReplayMemory(
            config.replay_size,
            obs=address,
            action=((), "bool"),
            streams=slots,
            n_step=config.n_step,
            gamma=self._gamma,
            alpha=config.priority_alpha,
            seed=seed,
        )
        self._length = max(-(-config.replay_size // slots), 2 * rollout) + self._stack + SPARE_ROWS
        self._positions = np.zeros(slots, np.int64)
        self._ages = np.zeros(slots, np.int64)

    def _allocate(self, rows: list[Tensor]) -> None:
        count = self._length * self._slots
        nbytes = count * sum(x[0].numel() * x.element_size() for x in rows)
        self._resident = self._device.has_room(nbytes)
        place = self._device.place if self._resident else torch.device("cpu")
        if place.type == "cpu":
            require_memory("the replay memory", nbytes, "Lower replay_size")
        self._stores = [x.new_empty(count, *x.shape[1:], device=place) for x in rows]
        for index, store in enumerate(self._stores if self._saved else ()):
            saved = self._saved.pop(f"store/{index}")
            store[: len(saved)] = saved

    def _rows(self, positions: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return positions % self._length * self._slots + slots

    def add(self, batch: Batch, host: Outcomes, follows: bool) -> None:
        """`follows` says that the rollout's first observations are the ones that the last one ended with."""
        assert batch.ends
        slots, stack, present = np.arange(self._slots), self._stack, host.present
        start = self._positions + (not follows)
        moves = present * (1 + host.truncated)  # a true last observation takes a position of its own
        positions = start + moves.cumsum(0) - moves
        self._positions = positions[-1] + moves[-1]
        rows = self._rows(positions, slots)
        end_rows = np.concatenate(
            [self._rows(self._positions, slots), self._rows(positions + 1, slots)[host.truncated]]
        )

        def newest(x: Tensor, axis: int) -> Tensor:
            return x.select(axis, -1) if stack > 1 else x

        values = [newest(batch.obs[0], 2), *batch.obs[1:], batch.actions]
        values = [x.flatten(0, 1) for x in values]
        if not self._stores:
            self._allocate(values)
        indices = self._indices([rows[present], end_rows, np.flatnonzero(present)])
        for store, x in zip(self._stores, values, strict=True):
            store[indices[0]] = x.to(store.device) if batch.present is None else x.to(store.device)[indices[2]]
        for store, x in zip(self._stores, [newest(batch.ends.obs[0], 1), *batch.ends.obs[1:]], strict=False):
            store[indices[1]] = x.to(store.device)

        addresses = (positions * self._slots + slots) * stack
        for t, own in enumerate(present if batch.present is not None else [slice(None)] * len(present)):
            before, after = addresses[t], addresses[t] + self._slots * stack
            if stack > 1:
                ages = self._ages * ~host.first[t] * (follows or t > 0)
                self._ages = np.minimum(ages + present[t], stack - 1)
                before, after = before + ages, after + self._ages
            ended = host.terminated[t, own], host.truncated[t, own]
            self._memory.add(before[own], ended[0], host.rewards[t, own], after[own], *ended, streams=slots[own])

    def _indices(self, arrays: list[np.ndarray]) -> list[Tensor]:
        return self._device.upload(arrays) if self._resident else list(map(torch.from_numpy, arrays))

    def count(self, steps: float, progress: float) -> None:
        self._steps += steps
        self._beta = self._config.priority_beta + (1 - self._config.priority_beta) * progress

    def _frames(self, addresses: np.ndarray) -> np.ndarray:
        """[N, stack] rows, the oldest first. An episode's first frame stands in for those before it."""
        places, ages = np.divmod(addresses[:, None], self._stack)
        back = np.minimum(ages, np.arange(self._stack)[::-1])
        return (places - back * self._slots) % (self._length * self._slots)

    def batches(self) -> Iterator[Transitions]:
        """The batches that `replay_ratio` calls for since the last call: none until `replay_start`."""
        config, size = self._config, self._config.batch_size
        for index, errors in self._errors:  # a rollout late, so that no update waits for a download
            self._memory.update_priorities(index, errors.numpy())
        self._errors.clear()
        while (owed := int(((self._steps - self._wanted) * config.replay_ratio - self._sampled) / size)) > 0:
            drawn = self._memory.sample(min(owed, max(MOST_DRAWN // size, 1)) * size, beta=self._beta, timeout=0)
            rewards, discounts, weights = self._device.upload([drawn[key] for key in ("reward", "discount", "weight")])
            rewards = self._normalizer(rewards, config.n_step)
            before, after = self._indices([self._frames(drawn["obs"]), self._frames(drawn["next_obs"])])
            columns = (x.split(size) for x in (before, after, rewards, discounts, weights))
            indices = drawn["index"].reshape(-1, size)
            for index, rows, next_rows, reward, discount, weight in zip(indices, *columns, strict=True):
                *obs, actions = self._gather(self._stores, rows)
                self._drawn = index
                self._sampled += size
                yield Transitions(obs, actions, reward, discount, self._gather(self._stores[:-1], next_rows), weight)

    def _gather(self, stores: list[Tensor], rows: Tensor) -> list[Tensor]:
        newest = rows[:, -1]
        found = [store.index_select(0, newest) for store in stores[self._stack > 1 :]]
        if self._stack > 1:
            found.insert(0, stores[0].index_select(0, rows.flatten()).unflatten(0, rows.shape))
        return found if self._resident else self._device.upload([x.numpy() for x in found])

    def update_priorities(self, errors: Tensor) -> None:
        """Sets the priorities of the last batch, if the replay is prioritised.

        Args:
            errors: [N], each at least 0.
        """
        if self._config.priority_alpha:
            self._errors.append((self._drawn, self._device.download_later(errors.detach().nan_to_num())))

    def ratio(self) -> float:
        return self._sampled / (self._steps - self._wanted) if self._sampled else 0.0

    def state(self) -> dict[str, Tensor]:
        used = min(int(self._positions.max()) + 1, self._length) * self._slots
        state = {f"memory/{name}": torch.from_numpy(array) for name, array in self._memory._state().items()}
        state["positions"] = torch.from_numpy(self._positions)
        state["length"] = torch.tensor(self._length)
        for index, store in enumerate(self._stores):  # a view would be saved with all of its storage
            state[f"store/{index}"] = store.cpu() if used == len(store) else store[:used].to("cpu", copy=True)
        return state | self._saved

    def restore(self, state: dict[str, Tensor]) -> None:
        if state["length"] != self._length or len(state["positions"]) != self._slots:
            raise ValueError("replay_size or num_envs has changed")
        self._memory._restore({key[7:]: value.numpy() for key, value in state.items() if key.startswith("memory/")})
        self._positions = state["positions"].numpy().copy()
        self._saved = {key: value for key, value in state.items() if key.startswith("store/")}
        self._wanted = max(self._wanted - len(self._memory), 0)

    def close(self) -> None:
        self._stores.clear()
        self._memory.close()
