"""`make_vec`: the pool as a gymnasium VectorEnv, in lockstep or with `send` and `recv`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from asyncrl._csampler import Op
from asyncrl.core.checks import WorkerError, whole
from asyncrl.core.host import cpu_count
from asyncrl.sampler._cinfo import batch_infos
from asyncrl.sampler.factories import EnvLike, factories_for
from asyncrl.sampler.pool import Pool
from asyncrl.sampler.spaces import nest

Seed = int | Sequence[int | None] | None
Method = TypeVar("Method", bound=Callable[..., Any])


def closes_on_failure(method: Method) -> Method:
    @functools.wraps(method)
    def guarded(self: "VectorEnv", *args: Any, **kwargs: Any) -> Any:
        if self.closed:
            raise gym.error.ClosedEnvironmentError("this vector env is closed")
        try:
            return method(self, *args, **kwargs)
        except WorkerError:
            self.close(patient=False)
            raise

    return cast(Method, guarded)


class VectorEnv(gym.vector.VectorEnv):
    """What `make_vec` returns.

    The observation ring has two halves, so that what `recv` returned is not overwritten while the next steps run.
    """

    def __init__(self, pool: Pool, batch_size: int, copy: bool, autoreset_mode: AutoresetMode) -> None:
        self._pool, self.batch_size, self.copy, self.autoreset_mode = pool, batch_size, copy, autoreset_mode
        self.num_envs, self.workers = pool.size, pool.workers
        self.single_observation_space, self.single_action_space, metadata, self.render_mode = pool.traits
        self.metadata = {**metadata, "autoreset_mode": autoreset_mode}
        self._op = Op.STEP_AND_RESET if autoreset_mode is AutoresetMode.SAME_STEP else Op.STEP
        self._all = np.arange(pool.size)
        self._half = len(pool.obs[0]) // 2
        self._rows = self._all  # where the last whole batch lies
        self._next = self._half  # the first row of the next `recv`
        self._pending = np.zeros(pool.size, bool)
        self._waiting = 0  # the count of pending envs
        self._started = self._scattered = False

    # Built on demand: a batched Box holds four arrays of the batch's size, more memory than the ring itself.
    @functools.cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @closes_on_failure
    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Resets every env, or those in `options["reset_mask"]`. Steps that are under way are dropped."""
        seeds, ids = self._seeds(seed), self._all
        if options is not None and "reset_mask" in options:
            options = dict(options)  # vector wrappers look for the mask afterwards
            ids = self._masked(options.pop("reset_mask"))
        self._settle()
        self._pool.move_obs(self._rows)
        self._pool.reset(ids, self._rows[ids], Op.RESET, seeds, options)
        self._pool.wait()
        self._started, self._scattered = True, False
        notes = [(ids[position], infos) for position, infos in self._pool.dispatcher.results(ids)[3]]
        return self._observations(self._rows[0], self.num_envs), batch_infos(notes, self._add_info)

    @closes_on_failure
    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Steps every env and waits for them all."""
        if self._waiting:
            raise RuntimeError(f"{self._waiting} envs are still stepping: call recv() or reset() before step()")
        self._check_running(self._all)
        if self.batch_size < self.num_envs:
            self._settle()
        self._pool.submit(self._all, self._rows, self._op, self._pool.layout.split_actions(actions))
        try:
            self._pool.wait(self._all)
        except KeyboardInterrupt:
            self._started = False  # the step's results are lost
            raise
        self._scattered = False
        return self._results(self._rows[0], self._all)

    @closes_on_failure
    def async_reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        """Starts a reset of every env, for `recv` to collect."""
        seeds = self._seeds(seed)
        self._settle()
        self._pool.reset(self._all, self._rows_for(self._all), Op.RESET, seeds, options)
        self._pending[:], self._waiting, self._started = True, self.num_envs, True

    @closes_on_failure
    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Starts a step of the envs in `env_ids` (all by default), for `recv` to collect."""
        ids = self._all if env_ids is None else np.asarray(env_ids)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError(f"env_ids must be a list of integers, got {env_ids!r:.80}")
        ids = np.ascontiguousarray(ids, np.int64)
        if not self._pool.dispatcher.are_free(ids, self._pending):
            raise ValueError(
                f"env_ids must be from 0 to {self.num_envs - 1}, and each env must come back from recv() before its "
                f"next action; got {ids}"
            )
        self._check_running(ids)
        self._pool.submit(ids, self._rows_for(ids), self._op, self._pool.layout.split_actions(actions))
        self._pending[ids] = True
        self._waiting += len(ids)

    @closes_on_failure
    def recv(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any], np.ndarray]:
        """As `step` returns, for the first `batch_size` envs that are ready, followed by their ids."""
        if self._waiting < self.batch_size:
            raise RuntimeError(
                f"recv() needs {self.batch_size} envs under way and {self._waiting} are: "
                "call async_reset() or send() first"
            )
        start, ids = self._next, self._all[: self.batch_size].copy()
        if self.batch_size == self.num_envs:
            self._pool.wait()
            self._rows = start + self._all
        else:
            while not self._pool.dispatcher.take_rows(start, ids):
                self._pool.check()
            self._scattered = True
        self._next = (start + self.batch_size) % (2 * self._half)
        self._pending[ids] = False
        self._waiting -= self.batch_size
        return (*self._results(start, ids), ids)

    def _rows_for(self, ids: np.ndarray) -> np.ndarray | None:
        return self._next + ids if self.batch_size == self.num_envs else None

    def _settle(self) -> None:
        """Lets the steps under way finish, and forgets them."""
        self._pool.wait()
        self._pending[:], self._waiting = False, 0
        self._rows, self._next = self._all, self._half
        self._pool.dispatcher.rewind(self._half)

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None or np.ndim(seed) == 0:
            seed = [None if seed is None else whole("seed", seed, 0) + env for env in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise ValueError(f"a list of seeds must have one for each of the {self.num_envs} envs, got {len(seed)}")
        return [None if each is None else whole("seed", each, 0) for each in seed]

    def _masked(self, mask: Any) -> np.ndarray:
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a numpy array of bool, got {mask!r:.80}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(f"reset_mask must have shape ({self.num_envs},) and at least one True, got {mask!r:.80}")
        if not mask.all() and (self._scattered or self._waiting or not self._started):
            raise RuntimeError("reset_mask needs every env's last observation: use it after reset() or step()")
        return np.flatnonzero(mask)

    def _check_running(self, ids: np.ndarray) -> None:
        if not self._started:
            raise gym.error.ResetNeeded("call reset() or async_reset() before stepping")
        if self.autoreset_mode is AutoresetMode.DISABLED and not (running := self._pool.cells["running"][ids]).all():
            raise gym.error.ResetNeeded(f"envs {ids[~running].tolist()} have finished: reset them with a reset_mask")

    def _observations(self, start: int, count: int) -> Any:
        views = [array[start : start + count] for array in self._pool.obs]
        return nest(self._pool.layout.obs_tree, [view.copy() for view in views] if self.copy else views)

    def _results(self, start: int, ids: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rewards, terminated, truncated, notes = self._pool.dispatcher.results(ids)
        infos = batch_infos(notes, self._add_info)
        if infos and len(ids) < self.num_envs:
            infos = _first(infos, len(ids))
        return self._observations(start, len(ids)), rewards, terminated, truncated, infos

    @closes_on_failure
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of a method, or its value of an attribute."""
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would go behind the vector env's back: use its own {name}()")
        return tuple(value for part in self._pool.ask("call", lambda *_: (name, args, kwargs)) for value in part)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    @closes_on_failure
    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple gives each env its own value; anything else goes to them all."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"set_attr needs one value for each of the {self.num_envs} envs, got {len(values)}")
        self._pool.ask("set_attr", lambda first, end: (name, values[first:end]))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    np_random = property(lambda self: self.call("np_random"))
    np_random_seed = property(lambda self: self.call("np_random_seed"))

    def close_extras(self, patient: bool = True, **kwargs: Any) -> None:
        self.closed = True
        self._pool.close(patient=patient)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.close(patient=kind is None)


def _first(infos: dict[str, Any], count: int) -> dict[str, Any]:
    return {key: _first(value, count) if isinstance(value, dict) else value[:count] for key, value in infos.items()}


def make_vec(
    env: EnvLike | Sequence[EnvLike],
    *,
    num_envs: int | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    copy: bool = True,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    env_kwargs: Mapping[str, Any] | None = None,
    pin: bool = False,
    stall_limit: float | None = None,
) -> VectorEnv:
    """A gymnasium VectorEnv whose envs step in forked workers and write into shared memory.

    Args:
        env: a gymnasium id, "file.py:factory", a factory, or a list of them with one for each env.
        num_envs: 1 by default, or the list's length.
        workers: processes; by default one for each usable core. 0 steps the envs in this process.
        batch_size: how many envs `recv` waits for; all by default.
        copy: False returns observations as views, valid until the next `step`, `reset` or `recv`.
        autoreset_mode: as in gymnasium.
        env_kwargs: passed to `gymnasium.make` or to the factory.
        pin: binds each worker to one core.
        stall_limit: seconds after which an env that has not returned raises WorkerError, with its stack.
    """
    factories = factories_for(env, num_envs, env_kwargs)
    size, mode = len(factories), AutoresetMode(autoreset_mode)
    workers = cpu_count() if workers is None else whole("workers", workers, 0)
    batch_size = size if batch_size is None else whole("batch_size", batch_size)
    if batch_size > size:
        raise ValueError(f"batch_size must be at most num_envs, {size}; got {batch_size}")
    if batch_size < size and mode is AutoresetMode.DISABLED:
        raise ValueError("a batch_size below num_envs needs envs that reset themselves: use another autoreset_mode")
    half = -(-size // batch_size) * batch_size  # so that no batch wraps around the ring
    return VectorEnv(Pool(factories, workers, 2 * half, pin=pin, stall_limit=stall_limit), batch_size, copy, mode)
