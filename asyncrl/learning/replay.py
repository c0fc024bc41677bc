"""A replay memory whose observations and actions stay on the device, if they fit there.

The core's `ReplayMemory` keeps the books: it holds only each observation's *address*, and gives n-step returns and
priorities. An address is `(position·slots + slot)·stack + age`, where the age counts the episode's earlier frames.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.replay import ReplayMemory
from asyncrl.core.rollout import Rollout
from asyncrl.core.segment import require_memory
from asyncrl.learning.batch import Batch
from asyncrl.learning.device import Placement
from asyncrl.learning.rewards import Rewards
from asyncrl.nets.encoders import Obs
from asyncrl.settings.schema import ReplayConfig

SPARE_ROWS = 16  # These let a frame outlive every address of it.
MOST_DRAWN = 1 << 20  # One draw takes no more transitions than this.


class Transitions(NamedTuple):
    """These are N sampled transitions. The target for each is `rewards + discounts × value(next_obs)`.

    Attributes:
        obs: The list has a tensor for each leaf of the raw observations, and then the action mask if there is one.
        actions: These are the [N, K] raw actions.
        rewards: Each of these [N] is the discounted sum of up to `n_step` rewards.
        discounts: Each of these [N] is gamma to the power of those steps, or 0 after a termination.
        next_obs: These observations come that many steps later. At a truncation it is the true last observation.
        weights: These [N] importance weights are all 1, unless the replay is prioritised.
    """

    obs: Obs
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_obs: Obs
    weights: Tensor


class Replay:
    """`Context.replay` makes one. The run adds each rollout, and an algorithm calls the two methods below."""

    def __init__(self, config: ReplayConfig, rewards: Rewards, placement: Placement) -> None:
        self._config = config
        self._rewards = rewards
        self._device = placement.device
        self._seed = placement.seed
        self._slots = placement.slots
        self._stack = placement.frame_stack
        self._length = (
            max(math.ceil(config.replay_size / self._slots), 2 * placement.rollout) + self._stack + SPARE_ROWS
        )
        self._positions = np.zeros(self._slots, np.int64)
        self._ages = np.zeros(self._slots, np.int64)
        self._stores: list[Tensor] = []  # The first rollout makes one for each leaf's frames, and one for the actions.
        self._resident = True  # The stores are on the device.
        self._saved: dict[str, Tensor] = {}  # These were restored, and wait for the stores to be made.
        self._warm_up = float(max(config.replay_start, (config.n_step + 1) * self._slots))
        self._steps = 0.0  # Each rank has collected this many.
        self._sampled = 0
        self._beta = config.priority_beta
        self._drawn = np.zeros(0, np.int64)
        self._errors: list[tuple[np.ndarray, Tensor]] = []

    @cached_property
    def _memory(self) -> ReplayMemory:
        """It is made only for training, so an agent that is evaluated takes no room for it."""
        config = self._config
        return ReplayMemory(
            config.replay_size,
            obs=((), "int64"),
            action=((), "bool"),
            streams=self._slots,
            n_step=config.n_step,
            gamma=self._rewards.gamma,
            alpha=config.priority_alpha,
            seed=self._seed,
        )

    def reserve(self) -> None:
        """Makes the books now, so that a lack of memory is reported before the first step."""
        len(self._memory)

    def _allocate(self, rows: list[Tensor]) -> None:
        count = self._length * self._slots
        nbytes = count * sum(x[0].numel() * x.element_size() for x in rows)
        self._resident = self._device.has_room(nbytes)
        place = self._device.place if self._resident else torch.device("cpu")
        if place.type == "cpu":
            require_memory("the replay memory", nbytes, "Lower replay_size")
        self._stores = [x.new_empty(count, *x.shape[1:], device=place) for x in rows]
        for index, store in enumerate(self._stores):
            saved = self._saved.pop(f"store/{index}", store[:0])
            store[: len(saved)] = saved

    def _rows(self, positions: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return positions % self._length * self._slots + slots

    def add(self, batch: Batch, rollout: Rollout, follows: bool) -> None:
        """`follows` says that the rollout's first observations are the ones that the last one ended with."""
        assert batch.ends
        memory, stack, present = self._memory, self._stack, rollout.present
        slots = np.arange(self._slots)
        rewards = self._rewards.clipped(rollout.rewards[present])
        start = self._positions if follows else self._positions + 1
        moves = present * (1 + rollout.truncated)  # a true last observation takes a position of its own
        positions = start + moves.cumsum(0) - moves
        self._positions = positions[-1] + moves[-1]
        rows = self._rows(positions, slots)
        end_rows = np.concatenate(
            [self._rows(self._positions, slots), self._rows(positions + 1, slots)[rollout.truncated]]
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

        before = (positions * self._slots + slots) * stack
        after = before + self._slots * stack
        if stack > 1:
            for t in range(len(present)):
                ages = self._ages * ~rollout.first[t] * (follows or t > 0)
                self._ages = np.minimum(ages + present[t], stack - 1)
                before[t] += ages
                after[t] += self._ages
        terminated, truncated = rollout.terminated[present], rollout.truncated[present]
        no_actions = np.zeros_like(terminated)
        streams = np.nonzero(present)[1]
        memory.add(before[present], no_actions, rewards, after[present], terminated, truncated, streams=streams)

    def _indices(self, arrays: list[np.ndarray]) -> list[Tensor]:
        return self._device.upload(arrays) if self._resident else list(map(torch.from_numpy, arrays))

    def count(self, steps: float, progress: float) -> None:
        self._steps += steps
        self._beta = self._config.priority_beta + (1 - self._config.priority_beta) * progress

    def _frames(self, addresses: np.ndarray) -> np.ndarray:
        """Returns [N, stack] rows, the oldest first. An episode's first frame stands in for those before it."""
        places, ages = np.divmod(addresses[:, None], self._stack)
        back = np.minimum(ages, np.arange(self._stack)[::-1])
        return (places - back * self._slots) % (self._length * self._slots)

    def batches(self) -> Iterator[Transitions]:
        """Yields the batches that `replay_ratio` calls for since the last call. None come until `replay_start`."""
        config, size = self._config, self._config.batch_size
        if self._errors:  # They are a rollout late, so an inference has usually waited for them already.
            self._device.finish_downloads()
        for index, errors in self._errors:
            self._memory.update_priorities(index, errors.numpy())
        self._errors.clear()
        while (owed := int(((self._steps - self._warm_up) * config.replay_ratio - self._sampled) / size)) > 0:
            drawn = self._memory.sample(min(owed, max(MOST_DRAWN // size, 1)) * size, beta=self._beta, timeout=0)
            rewards, discounts, weights = self._device.upload([drawn[key] for key in ("reward", "discount", "weight")])
            rewards = self._rewards.normalizer(rewards, config.n_step)
            before, after = self._indices([self._frames(drawn["obs"]), self._frames(drawn["next_obs"])])
            columns = (x.split(size) for x in (before, after, rewards, discounts, weights))
            indices = drawn["index"].reshape(-1, size)
            for index, rows, next_rows, reward, discount, weight in zip(indices, *columns, strict=True):
                *obs, actions = self._gather(self._stores, rows)
                self._drawn = index
                self._sampled += size
                yield Transitions(obs, actions, reward, discount, self._gather(self._stores[:-1], next_rows), weight)

    def _gather(self, stores: list[Tensor], rows: Tensor) -> list[Tensor]:
        found = [store.index_select(0, rows[:, -1]) for store in (stores[1:] if self._stack > 1 else stores)]
        if self._stack > 1:
            found.insert(0, stores[0].index_select(0, rows.flatten()).unflatten(0, rows.shape))
        return found if self._resident else self._device.upload([x.numpy() for x in found])

    def update_priorities(self, errors: Tensor) -> None:
        """Sets the priorities of the last batch, if the replay is prioritised.

        Args:
            errors: Each transition's priority becomes its entry here, usually the size of its TD error.
        """
        if self._config.priority_alpha:
            self._errors.append((self._drawn, self._device.download_later(errors.detach().nan_to_num())))

    def ratio(self) -> float:
        return self._sampled / (self._steps - self._warm_up) if self._sampled else 0.0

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
        self._memory._restore(
            {key.removeprefix("memory/"): value.numpy() for key, value in state.items() if key.startswith("memory/")}
        )
        self._positions = state["positions"].numpy().copy()
        self._saved = {key: value for key, value in state.items() if key.startswith("store/")}
        self._warm_up = max(self._warm_up - len(self._memory), 0)

    def close(self) -> None:
        self._stores.clear()
        if "_memory" in vars(self):
            self._memory.close()
