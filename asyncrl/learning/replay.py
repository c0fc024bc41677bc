"""A run's replay memory: what goes into its timeline, and the samplers that draw from it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils._pytree import tree_map

from asyncrl.core.checks import conform, whole
from asyncrl.core.processes.signals import uninterrupted
from asyncrl.core.rollout import Rollout, rounds
from asyncrl.core.shared._creplay import MAX_ROWS, Priorities
from asyncrl.devices.device import CPU, Placement
from asyncrl.devices.peers import Peers
from asyncrl.learning import _ctimeline
from asyncrl.learning.batch import Batch
from asyncrl.learning.draws import BurnIn, Sequences, Transitions
from asyncrl.learning.networks import Networks
from asyncrl.learning.rewards import Rewards
from asyncrl.learning.timeline import CONTINUES, NONE, TERMINATES, TRUNCATES, Steps, Timeline
from asyncrl.learning.units import raw_actions
from asyncrl.nets.policy import State
from asyncrl.settings.schema import ReplayConfig

T = TypeVar("T")
GATHERED_BYTES = 1 << 18  # Observations of this size in all stay in the cache until their batch's turn.
MOST_DRAWN = 1 << 18  # One draw takes no more transitions than this.
AUTO_N_STEPS = 2, 3  # `n_step=auto` starts with the first of these, and may change to the second.
MAX_SHARE = 0.9  # A sequence's priority is this much its largest error, and otherwise its mean error, as in R2D2.


class Replay:
    """`Context.replay` makes one. The run adds each rollout, and an algorithm calls the methods below.

    It keeps the rewards as the envs gave them, and clips, scales and discounts them only as they are drawn.
    """

    def __init__(self, config: ReplayConfig, networks: Networks, rewards: Rewards, placement: Placement) -> None:
        self._config = config
        self._networks = networks
        self._rewards = rewards
        self._placement = placement
        self._device = placement.device
        self._share = share = placement.share
        self._size = math.ceil(config.replay_size * share.fraction * share.copies)  # Learners divide the memory.
        self._rng = np.random.default_rng(placement.seed)
        self._newest = np.full(placement.slots, NONE)  # Each slot's next step will follow this one.
        self._waiting = np.zeros(
            0, np.int64
        )  # These steps are not drawn yet, since their n-step returns are not whole.
        self._n_step, self._longest = AUTO_N_STEPS if config.n_step == "auto" else (config.n_step, config.n_step)
        self._warm_up = float(max(config.replay_start, (self._longest + 1) * sum(share.columns) / share.copies))
        self._steps = 0.0  # Each rank has collected this many.
        self._restored = 0
        self._sampled = 0
        self._beta = config.priority_beta
        self._drawn = np.zeros(0, np.int64)  # The last batch began at these steps,
        self._present = np.zeros((1, 0), bool)  # and had steps at these [T, B] places.
        self._has_begun = False
        self._demonstrations: list[Steps] = []
        self._kept = range(0)  # The demonstrations have these ids now.
        self._errors: list[tuple[np.ndarray, np.ndarray, Tensor]] = []

    @cached_property
    def _timeline(self) -> Timeline:
        """It is made when it is first needed, so an agent that is evaluated takes no room for it."""
        placement = self._placement
        length = self._size + (self._longest - 1 + placement.rollout) * placement.slots
        if length > MAX_ROWS:
            raise ValueError(f"the replay memory can hold {MAX_ROWS:,} transitions at most. Lower replay_size.")
        return Timeline(length, placement.frame_stack, self._device)

    @cached_property
    def _priorities(self) -> Priorities:
        return Priorities(self._timeline.books.length)

    @property
    def has_demonstrations(self) -> bool:
        return bool(self._demonstrations)

    def begin(self) -> None:
        """Take the memory now, so that a lack of it is reported before the first step. Every peer must call it."""
        self._has_begun = True
        _ = self._priorities
        self._keep_demonstrations()
        self._warm_up = max(self._warm_up - self._share.peers.total(self._restored) / self._share.copies, 0)

    def draws_for(self, steps: int) -> tuple[float, float]:
        """Return the batches that so many env steps call for, and the transitions in all of them."""
        samples = steps * self._config.replay_ratio
        return samples / self._config.batch_size, samples

    def most_bytes(self, steps: int) -> int:
        """Return a bound on the bytes of observations that the memory holds after `steps` steps."""
        leaves = self._networks.observation_space.leaves
        return min(steps, self._size) * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    def record(self, batch: Batch, rollout: Rollout, states: State, follows: bool) -> None:
        """`follows` says that the rollout's first observations are the ones that the last one ended with."""
        assert batch.ends
        timeline, present, truncated = self._timeline, rollout.present, rollout.truncated
        slots = present.shape[1]
        endings = np.where(rollout.terminated, TERMINATES, truncated * TRUNCATES).astype(np.int8)
        self._newest = np.where((self._newest >= timeline.oldest) & follows, self._newest, NONE)
        ended = timeline["endings"][timeline.rows(self._newest)] != CONTINUES
        stops = np.array([span.stop for span in rounds(rollout)])
        flags = present, rollout.first, endings
        places, previous = _ctimeline.link(self._newest, ended, *flags, rollout.slots, stops, timeline.count)
        if not len(places):
            return

        # The observations are followed by the batch's ends: the last ones, and then those of the truncated episodes.
        next_places = np.where(
            truncated.flat[places], present.size + slots - 1 + truncated.cumsum()[places], places + slots
        )
        here, there = self._device.upload([places, next_places])
        obs = [torch.cat([x.flatten(0, 1), ends]) for x, ends in zip(batch.obs, batch.ends.obs, strict=True)]
        records = {"actions": batch.actions} | {f"extras/{name}": x for name, x in batch.extras.items()}
        records |= {} if states is None else {"state": states}
        records = {name: x.flatten(0, 1).index_select(0, here) for name, x in records.items()}
        before, after = ([x.index_select(0, rows) for x in obs] for rows in (here, there))
        self._append(Steps(before, after, records, rollout.rewards.take(places), endings.take(places), previous))
        self._keep_demonstrations()

    def _keep_demonstrations(self) -> None:
        """Append the demonstrations at first, and again whenever they have become the oldest steps and are dropped."""
        timeline, start = self._timeline, self._timeline.count
        if not self._demonstrations or (self._kept and self._kept.start >= timeline.oldest):
            return
        for steps in self._demonstrations:
            self._append_own(steps)
        self._kept = range(start, timeline.count)
        self._priorities.withdraw(timeline.rows(np.array(self._kept, np.int64)))  # They are drawn apart from the rest.

    def _append_own(self, steps: Steps) -> None:
        """Each of the `steps` follows the one before it."""
        start = self._timeline.count
        self._append(steps._replace(previous=np.array([NONE, *range(start, start + len(steps.rewards) - 1)])))

    def add(
        self,
        obs: Sequence[Tensor | ArrayLike],
        actions: Tensor | ArrayLike,
        rewards: Tensor | ArrayLike,
        next_obs: Sequence[Tensor | ArrayLike],
        terminated: Tensor | ArrayLike,
        extras: Mapping[str, Tensor | ArrayLike] | None = None,
        *,
        env_units: bool | None = None,
    ) -> None:
        """Add N transitions of your own, such as demonstrations or relabelled steps.

        Those that an algorithm's constructor adds are demonstrations: they stay in the memory, and make up a quarter of
        each batch. Later ones are drawn and overwritten like the run's.

        One whose `obs` is the `next_obs` of the one before it carries that episode on, in n-step returns and sequences.

        Args:
            obs: A list with an [N, ...] array for each leaf of the raw observations, and then the action mask if any.
            actions: The [N, K] raw actions, or with `env_units` the env's own.
            rewards: The [N] rewards as an env would give them, neither clipped nor normalised.
            next_obs: The observations that follow, in the same form.
            terminated: The [N] flags of the transitions that end an episode with no bootstrap.
            extras: [N, ...] arrays that stand for what `act` records. Whatever is left out is 0.
            env_units: True if the actions are as the env takes them, and False if they are raw. Without it they are
                taken for raw, and refused if they are out of range, or if their range cannot show which they are.
        """
        count, stack = np.size(_array(rewards)), self._placement.frame_stack
        if count > self._config.replay_size:
            raise ValueError(f"{count:,} transitions do not fit in a replay_size of {self._config.replay_size:,}")
        leaves = self._networks.action_space.leaves
        action_type = np.dtype(np.float32 if any(leaf.kind == "Box" for leaf in leaves) else np.int64)
        actions = conform("actions", _array(actions), (count, sum(leaf.size for leaf in leaves)), action_type)
        rewards = conform("rewards", _array(rewards), (count,), np.dtype(np.float32))
        terminated = conform("terminated", _array(terminated), (count,), np.dtype(bool))
        before, after = self._observations("obs", obs, count), self._observations("next_obs", next_obs, count)
        records = {"actions": actions} | {f"extras/{name}": _array(x) for name, x in (extras or {}).items()}
        if any(x.shape[:1] != (count,) for x in records.values()):
            raise ValueError(f"each of the extras needs a row for each of the {count} transitions")
        if not all(np.isfinite(x).all() for x in (rewards, actions, *before, *after)):
            raise ValueError("the observations, actions and rewards of a transition must be finite")
        records["actions"] = raw_actions(self._networks.action_space, actions, env_units)
        if stack > 1 and (before[0][:, 1:] != after[0][:, :-1])[~terminated].any():
            raise ValueError("next_obs must have the frames of obs, without the oldest and with one more")
        same = [(x[1:] == y[:-1]).all(tuple(range(1, x.ndim))) for x, y in zip(before, after, strict=True)]
        endings = np.where(terminated, TERMINATES, np.where([*np.all(same, 0), False][:count], CONTINUES, TRUNCATES))
        are_demonstrations = self._config.demonstration_share and not self._has_begun
        if are_demonstrations and count:
            self._normalise_for(before, rewards, endings)
        if self._share.divides and not self._steps:  # Every learner's constructor adds them all, so each keeps a part.
            share = self._share
            start = count * share.first_column // sum(share.columns)
            own = slice(start, count * (share.first_column + self._placement.slots) // sum(share.columns))
            before, after, rewards, endings, records = tree_map(
                lambda x: x[own], (before, after, rewards, endings, records)
            )
            endings[-1:][endings[-1:] == CONTINUES] = TRUNCATES
        if not len(rewards):
            return
        tensors = dict(zip(records, self._device.upload(list(records.values())), strict=True))
        steps = Steps(
            self._device.upload(before), self._device.upload(after), tensors, rewards.copy(), endings, endings
        )
        if are_demonstrations:
            self._demonstrations.append(steps)
            self._size += len(rewards)
        else:
            self._append_own(steps)
            self._keep_demonstrations()

    def _normalise_for(self, obs: list[np.ndarray], rewards: np.ndarray, endings: np.ndarray) -> None:
        """Let the normalisers take in demonstrations, which may lie far beyond all that an untrained policy meets."""
        self._networks.update_normalizers(Peers(), CPU.upload(obs), None)
        normalizer, carries = self._rewards.normalizer, self._rewards.gamma * (np.roll(endings, 1) == CONTINUES)
        if normalizer.adaptive:
            steps = zip(self._rewards.clipped(rewards).tolist(), carries.tolist(), strict=True)
            returns = list(accumulate(steps, lambda total, step: step[0] + step[1] * total, initial=0.0))
            normalizer.merge(normalizer.moments(torch.tensor(returns[1:], dtype=torch.float64), None))

    def _observations(self, name: str, parts: Sequence[Tensor | ArrayLike], count: int) -> list[np.ndarray]:
        networks = self._networks
        fields = [(leaf.shape, leaf.dtype) for leaf in networks.observation_space.leaves]
        if networks.mask:
            fields.append(((sum(sum(leaf.counts()) for leaf in networks.action_space.leaves),), np.dtype(np.int8)))
        if not isinstance(parts, list | tuple) or len(parts) != len(fields):
            raise ValueError(f"{name} must be a list of {len(fields)} arrays: one for each leaf, and then any mask")
        pairs = enumerate(zip(parts, fields, strict=True))
        return [conform(f"{name}[{n}]", _array(x), (count, *shape), dtype) for n, (x, (shape, dtype)) in pairs]

    def _append(self, steps: Steps) -> None:
        """Let the steps whose returns are now whole be drawn, and drop as many of the oldest."""
        timeline, count = self._timeline, len(steps.rewards)
        self._lengthen_returns(steps.endings)
        with uninterrupted:
            self._drop_before(timeline.count + count - timeline.books.length)
            timeline.append(steps)
        ids = np.concatenate([self._waiting, np.arange(timeline.count - count, timeline.count)])
        ids = ids[ids >= timeline.oldest]
        last, lengths, _ = timeline.look_ahead(ids, self._n_step)
        waits = (lengths < self._n_step) & (timeline["endings"][timeline.rows(last)] == CONTINUES)
        newest = set(self._newest.tolist())  # An episode that a reset broke off gets no further.
        waits[waits] = [step in newest for step in last[waits].tolist()]
        self._waiting = ids[waits]
        self._priorities.offer(timeline.rows(ids[~waits]))
        self._drop_before(timeline.count - len(self._waiting) - self._size)

    def _lengthen_returns(self, endings: np.ndarray) -> None:
        """News of a fall has to travel back through steps that do not show it."""
        if self._n_step < self._longest and (endings == TERMINATES).any():
            self._n_step = self._longest

    def _drop_before(self, oldest: int) -> None:
        timeline = self._timeline
        self._priorities.withdraw(timeline.rows(np.arange(timeline.oldest, oldest)))
        timeline.oldest = max(timeline.oldest, oldest)

    def count(self, steps: int, progress: float) -> None:
        self._steps += steps / self._share.copies
        self._beta = self._config.priority_beta + (1 - self._config.priority_beta) * progress

    def _draws(self, starts: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the [batches, start] ids and weights that are owed. A batch counts as `size` transitions."""
        config, timeline = self._config, self._timeline
        self._set_priorities()
        while (owed := int(((self._steps - self._warm_up) * config.replay_ratio - self._sampled) / size)) > 0:
            shape = min(owed, max(MOST_DRAWN // size, 1)), self._share.part_of(starts)
            rows, weights = self._priorities.draw(self._rng.random(math.prod(shape)), self._beta)
            if self._share.divides:  # One memory would draw from this part in proportion to its priorities.
                own = self._priorities.total()
                weights *= own / (self._share.fraction * self._share.peers.sum(torch.tensor(own)).item())
            ids, weights = (
                (timeline.oldest + timeline.rows(rows - timeline.oldest)).reshape(shape),
                weights.reshape(shape),
            )
            if self._kept:
                shown = np.s_[:, : round(config.demonstration_share * shape[1])]
                ids[shown] = self._rng.integers(self._kept.start, self._kept.stop, ids[shown].shape)
                weights[shown] = weights.mean()
            yield ids, weights

    def _uploaded(self, rows: list[np.ndarray], others: list[np.ndarray]) -> list[Tensor]:
        """Upload a whole draw at once. The `rows` stay on the host if the timeline is there."""
        upload = self._device.upload
        return upload(rows + others) if self._timeline.resident else [*map(torch.from_numpy, rows), *upload(others)]

    def _counted(self, batches: Iterable[T], size: int) -> Iterator[tuple[int, T]]:
        """Enumerate a draw's batches, and count them as sampled. The rest are dropped if `add` moves the timeline."""
        count = self._timeline.count
        for index, batch in enumerate(batches):
            self._sampled += size
            yield index, batch
            if self._timeline.count != count:
                return

    def batches(self) -> Iterator[Transitions]:
        """Yield the batches that `replay_ratio` calls for since the last call. None come until `replay_start`."""
        config, timeline = self._config, self._timeline
        for ids, weights in self._draws(config.batch_size, config.batch_size):
            last, lengths, rewards = timeline.look_ahead(ids.ravel(), self._n_step)
            powers = self._rewards.gamma ** np.arange(self._n_step + 1)
            returns = np.einsum("k,ki->i", powers[:-1], self._rewards.clipped(rewards))
            discounts = powers[lengths] * (timeline["endings"][timeline.rows(last)] != TERMINATES)
            last = last.reshape(ids.shape)
            rows = [timeline.rows(ids), timeline.frame_rows(ids, False), timeline.frame_rows(last, True)]
            others = [x.astype(np.float32).reshape(ids.shape) for x in (returns, discounts, weights)]
            self._present = np.ones((1, ids.shape[1]), bool)
            for index, batch in self._counted(self._gathered(self._uploaded(rows, others)), config.batch_size):
                self._drawn = ids[index]
                yield batch

    def _gathered(self, draw: list[Tensor]) -> Iterator[Transitions]:
        """Yield a draw's batches. Small ones are gathered together, since a call of torch costs more than its copy."""
        timeline = self._timeline
        together = max(GATHERED_BYTES // (self._config.batch_size * timeline.observation_bytes), 1)
        groups = [draw] if len(draw[0]) <= together else zip(*(x.split(together) for x in draw), strict=True)
        for steps, before, after, rewards, discounts, weights in groups:
            obs, next_obs = (map(list, zip(*timeline.observations(x), strict=True)) for x in (before, after))
            rewards = self._rewards.normalizer(rewards, self._n_step)
            yield from map(Transitions, obs, timeline.recorded("actions", steps), rewards, discounts, next_obs, weights)

    def sequences(self, length: int) -> Iterator[Sequences]:
        """Do as `batches` does, with each batch's `batch_size` transitions drawn as sequences.

        Args:
            length: The most steps in a sequence, which has `length` + 1 rows.
        """
        config, timeline = self._config, self._timeline
        starts = math.ceil(config.batch_size / whole("length", length))
        for start_ids, weights in self._draws(starts, starts * length):
            ids, present = self._follow(start_ids, length)
            rows = timeline.rows(ids)
            endings = timeline["endings"][rows]
            first = present & (np.roll(endings, 1, 1) != CONTINUES)
            first[:, 0] = False
            discounts = np.float32(self._rewards.gamma) * (endings != TERMINATES)
            rewards = self._rewards.clipped(timeline["rewards"][rows])
            others = [rewards, discounts, first, present, weights[:, None] * present]
            frames = timeline.frame_rows(ids, ~present)
            early_rows, early_flags = self._burn_in(start_ids, round(config.burn_in * length))
            draw = self._uploaded([*early_rows, rows, frames], [*others, *early_flags])
            for index, parts in self._counted(zip(*draw, strict=True), starts * length):
                steps, frame_rows, reward, discount, begins, is_step, weight, *flags = parts[len(early_rows) :]
                burn_in = None
                if early_rows:
                    burn_in = BurnIn(timeline.observations(parts[0]), timeline.recorded("state", parts[1]), *flags)
                self._drawn = start_ids[index]
                self._present = present[index]
                names = timeline.records.columns
                extras = {name.partition("/")[2]: timeline.recorded(name, steps) for name in names if "/" in name}
                state = timeline.recorded("state", steps[0]) if "state" in names else None
                obs, actions = timeline.observations(frame_rows), timeline.recorded("actions", steps)
                reward = self._rewards.normalizer(reward)
                fields = obs, actions, reward, discount, begins, is_step, weight, state, extras
                yield Sequences(*fields, self._n_step, burn_in)

    def _burn_in(self, starts: np.ndarray, count: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the rows and the flags for each batch's `BurnIn` of `count` steps, if there is a state to renew."""
        timeline = self._timeline
        if not count or "state" not in timeline.records.columns:
            return [], []
        ids, is_whole = timeline.look_back(starts, count)
        ids = ids.swapaxes(0, 1)
        ends = timeline["endings"][timeline.rows(ids)] != CONTINUES
        first = np.concatenate([np.zeros_like(ends[:, :1]), ends[:, :-1]], 1)
        return [timeline.frame_rows(ids, False), timeline.rows(ids[:, 0])], [first, is_whole & ~ends[:, -1]]

    def _follow(self, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' [batches, length + 1, B] steps, and is false where a row is only the observation after."""
        timeline = self._timeline
        ids, present = [starts], [np.ones(starts.shape, bool)]
        for t in range(1, length + 1):
            rows = timeline.rows(ids[-1])
            following = timeline["following"][rows]
            needs_last_obs = present[-1] & (timeline["endings"][rows] == TRUNCATES)
            moves_on = (following != NONE) & ~needs_last_obs & (t < length)
            ids.append(np.where(moves_on, following, ids[-1]))
            present.append(moves_on)
        return np.stack(ids, 1), np.stack(present, 1)

    def update_priorities(self, errors: Tensor) -> None:
        """Set the priorities of the last batch, if the replay is prioritised.

        Args:
            errors: Each transition's new priority, usually the size of its TD error. For sequences it is [T, B], and
                each one's priority is 0.9 of its steps' largest entry, plus 0.1 of their mean.
        """
        if self._config.priority_alpha:
            if errors.numel() != self._present.size:
                raise ValueError(f"the last batch needs {self._present.size} priorities, got {errors.numel()}")
            self._errors.append((self._drawn, self._present, self._device.download_later(errors.detach().nan_to_num())))

    def _set_priorities(self) -> None:
        if self._errors:  # They are a rollout late, so an inference has usually waited for them already.
            self._device.finish_downloads()
        for ids, present, tensor in self._errors:
            errors = np.where(present, tensor.double().numpy().reshape(present.shape), 0)
            if errors.min() < 0:
                raise ValueError("priorities must be at least 0")
            priorities = MAX_SHARE * errors.max(0) + (1 - MAX_SHARE) * errors.sum(0) / present.sum(0)
            kept = (ids >= self._timeline.oldest) & ((ids < self._kept.start) | (ids >= self._kept.stop))
            self._priorities.set(self._timeline.rows(ids[kept]), priorities[kept] ** self._config.priority_alpha)
        self._errors.clear()

    def ratio(self) -> float:
        return self._sampled / (self._steps - self._warm_up) if self._sampled else 0.0

    def state(self) -> dict[str, Tensor]:
        timeline = self._timeline
        self._set_priorities()
        priorities = self._priorities.get(timeline.rows(np.arange(timeline.oldest, timeline.count)))
        alpha = torch.tensor(self._config.priority_alpha, dtype=torch.float64)
        return timeline.state() | {"priorities": torch.from_numpy(priorities), "priority_alpha": alpha}

    def restore(self, state: dict[str, Tensor]) -> None:
        """The memory may have been saved with any other replay settings, and any other number of envs."""
        timeline, alpha = self._timeline, self._config.priority_alpha
        self._drop_before(timeline.count)
        timeline.stack = state["books/frames"].shape[1] - 1  # A probe of the env need not find the same stack twice.
        timeline.restore(state | self._lengthened(state), self._size)
        rows = timeline.rows(np.arange(timeline.oldest, timeline.count))
        self._lengthen_returns(timeline["endings"][rows])
        saved = state["priorities"].numpy()[len(state["priorities"]) - len(rows) :]
        known = (saved > 0) & (state["priority_alpha"].item() == alpha)
        self._priorities.set(rows[known], saved[known])
        self._priorities.offer(rows[~known])
        self._restored = len(rows)

    def _lengthened(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the saved Sequences and texts that need more padding, since `max_items` has been raised."""
        space, found = self._networks.observation_space, {}
        for index in space.ragged | space.masks:
            leaf, name = space.leaves[index], f"frames/obs[{index}]"
            if (x := state.get(name)) is not None and x.shape[1] < leaf.shape[0]:
                padding = torch.from_numpy(leaf.blank(1)[:, x.shape[1] :])
                found[name] = torch.cat([x, padding.expand(len(x), *padding.shape[1:])], 1)
        return found

    def close(self) -> None:
        for name in ("_timeline", "_priorities"):
            vars(self).pop(name, None)


def _array(x: Tensor | ArrayLike) -> np.ndarray:
    return x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)
