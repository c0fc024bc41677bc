"""`make_vec`: the pool as a gymnasium VectorEnv, in lockstep or with `send` and `recv`."""

import functools
import multiprocessing
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, TypeVar, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from asyncrl._csampler import Op
from asyncrl.core.checks import WorkerError, ceil_div, whole
from asyncrl.core.host import cpu_count
from asyncrl.core.spaces import nest
from asyncrl.sampler._cinfo import batch_infos, join_infos
from asyncrl.sampler.backends.slots import Info, Options
from asyncrl.sampler.factories import EnvLike, factories_for
from asyncrl.sampler.pool import Pool

Seed: TypeAlias = int | Sequence[int | None] | None
StepResult: TypeAlias = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]
Method = TypeVar("Method", bound=Callable[..., Any])


def _require_open(closing: threading.Event) -> None:
    if closing.is_set():
        raise gym.error.ClosedEnvironmentError("this vector env is closed")


def guarded(method: Method) -> Method:
    """Admit one thread at a time, and close the vector env when a worker fails."""

    @functools.wraps(method)
    def guard(self: "VectorEnv", /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_use.acquire(False):
            _require_open(self._closing)
            raise RuntimeError("another thread is using this vector env: take turns, or give each thread its own")
        try:
            if self.closed:
                raise gym.error.ClosedEnvironmentError("this vector env is closed")
            return method(self, *args, **kwargs)
        except WorkerError:
            self.close(graceful=False)
            raise
        finally:
            self._in_use.release()

    return cast(Method, guard)


class VectorEnv(gym.vector.VectorEnv):
    """The gymnasium VectorEnv that `make_vec` returns. Its `num_envs` counts rows, so each agent of a game is one.

    As in gymnasium, `seed` is a list with a seed for each env, or a number s that gives env i the seed s + i. `options`
    are passed to each env's `reset`, and `actions` has a row for each env. A `timeout` is in seconds.
    """

    def __init__(self, pool: Pool, batch_size: int | None, copy: bool, autoreset_mode: AutoresetMode) -> None:
        self.num_envs = pool.size
        self.workers = pool.workers
        self.batch_size = batch_size or pool.size
        self.copy = copy
        self.autoreset_mode = pool.traits.autoreset_mode or autoreset_mode
        self.single_observation_space = pool.traits.observation_space
        self.single_action_space = pool.traits.action_space
        self.render_mode = pool.traits.render_mode
        self.metadata = {**pool.metadata, "autoreset_mode": self.autoreset_mode}
        self._pool = pool
        self._widths = np.diff(pool.starts)
        self._check_options(autoreset_mode)
        self._op = Op.STEP_AND_RESET if self.autoreset_mode is AutoresetMode.SAME_STEP else Op.STEP
        self._all = np.arange(len(self._widths))  # the pool's envs
        self._starts = pool.starts[:-1]
        self._half = pool.rows // 2  # The ring has two halves, so that new steps do not overwrite what `recv` returned.
        self._rows = self._starts  # by env: where the last whole batch lies
        self._next = self._half  # the first row of the next `recv`
        self._pending = np.zeros(len(self._all), bool)
        self._waiting = 0  # the count of pending slots
        self._awaited: Literal["reset", "step"] | None = None  # what `reset_async` or `step_async` has begun
        self._chosen = np.ones(self.num_envs, bool)  # the slots of the last reset
        self._resetting = self._all  # and their envs
        self._started = False
        self._scattered = False  # the newest observations are not one whole batch
        self._collector: object = None  # the collector that took the last step, if one did
        self._in_use = threading.RLock()
        self._closing = threading.Event()
        pool.on_wait = functools.partial(_require_open, self._closing)

    def _check_options(self, asked: AutoresetMode) -> None:
        if asked not in (self.autoreset_mode, AutoresetMode.NEXT_STEP):
            raise ValueError(f"this env has its own autoreset_mode, {self.autoreset_mode.value}; got {asked.value}")
        if self.batch_size == self.num_envs:
            return
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError("a batch_size below num_envs needs envs that reset themselves: use another autoreset_mode")
        if len(widths := set(self._widths.tolist())) > 1 or self.batch_size % max(widths):
            raise ValueError(
                f"these envs step {' or '.join(map(str, sorted(widths)))} at a time. That must be one number, and "
                f"batch_size a multiple of it; got {self.batch_size}"
            )

    # Built on demand: a batched Box holds four arrays of the batch's size, more memory than the ring itself.
    @functools.cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @guarded
    def reset(self, *, seed: Seed = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset every env, or those in `options["reset_mask"]`. Steps that are under way are dropped."""
        self._begin_reset(seed, options)
        return self.reset_wait()

    @guarded
    def reset_async(self, seed: Seed = None, options: Info | None = None) -> None:
        """Start a `reset` and return at once, as in gymnasium's AsyncVectorEnv."""
        self._require_awaited(None)
        self._begin_reset(seed, options)

    @guarded
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        """Wait for `reset_async` and return its result. After a `multiprocessing.TimeoutError`, call it again."""
        self._finish("reset", timeout)
        self._started = True
        envs = self._resetting
        results = [(env, self._pool.dispatcher.results(envs[i : i + 1])[3]) for i, env in enumerate(envs)]
        infos = self._infos([(self._starts[env], payloads[0][1]) for env, payloads in results if payloads], self._all)
        if self._pool.traits.autoreset_mode and not self._chosen.all():
            infos = _with_masks(infos, self._chosen)
        return self._observations(self._rows[0], self.num_envs), infos

    @guarded
    def step(self, actions: Any) -> StepResult:
        """Step every env and wait for them all."""
        self._begin_step(actions)
        try:
            self._finish("step", None)
        except KeyboardInterrupt:
            self._started = False  # the step's results are lost
            self._awaited = None
            raise
        return self._results(self._rows[0], self._all)

    @guarded
    def step_async(self, actions: Any) -> None:
        """Start a `step` and return at once, as in gymnasium's AsyncVectorEnv."""
        self._begin_step(actions)

    @guarded
    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Wait for `step_async` and return its result. After a `multiprocessing.TimeoutError`, call it again."""
        self._finish("step", timeout)
        return self._results(self._rows[0], self._all)

    def _begin_reset(self, seed: Seed, options: Info | None) -> None:
        seeds = self._seeds(seed)
        chosen = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:
            options = dict(options)  # vector wrappers look for the mask afterwards
            chosen = self._checked_mask(options.pop("reset_mask"))
        self._settle()
        self._pool.move_obs(self._rows)
        self._started = False
        self._collector = None
        self._chosen = chosen
        self._resetting = self._pool.reset(chosen, self._rows, Op.RESET, seeds, options)
        self._awaited = "reset"

    def _begin_step(self, actions: Any) -> None:
        if self._waiting:
            raise RuntimeError(f"{self._waiting} envs are still stepping: call recv() or reset() before step()")
        self._check_running(None)
        if self.batch_size < self.num_envs:
            self._settle()
        self._submit(self._all, self._rows, actions)
        self._awaited = "step"

    def _submit(self, envs: np.ndarray, rows: np.ndarray | None, actions: Any) -> None:
        self._collector = None
        self._pool.dispatcher.submit(envs, rows, self._op, self._pool.action_space.split(actions, "actions"))

    def _finish(self, call: Literal["reset", "step"], timeout: float | None) -> None:
        if self._awaited != call:
            self._require_awaited(call)
        if not self._pool.wait(None, timeout):
            raise multiprocessing.TimeoutError(f"{call}_wait() has waited {timeout:g} s; the envs are still at work")
        self._awaited = None
        self._scattered = False

    def _require_awaited(self, call: str | None) -> None:
        if call and self._awaited != call:
            raise gym.error.NoAsyncCallError(f"call {call}_async() before {call}_wait()", call)
        if self._awaited and not call:
            text = f"a {self._awaited} is under way: call {self._awaited}_wait() first"
            raise gym.error.AlreadyPendingCallError(text, self._awaited)

    @guarded
    def async_reset(self, *, seed: Seed = None, options: Info | None = None) -> None:
        """Start a reset of every env, for `recv` to collect."""
        seeds = self._seeds(seed)
        self._settle()
        self._collector = None
        self._pool.reset(np.ones(self.num_envs, bool), self._rows_for(self._all), Op.RESET, seeds, options)
        self._pending[:] = True
        self._waiting = self.num_envs
        self._started = True

    @guarded
    def send(self, actions: Any, env_ids: ArrayLike | None = None) -> None:
        """Start a step of the envs in `env_ids` (all by default), for `recv` to collect."""
        ids = np.arange(self.num_envs) if env_ids is None else np.asarray(env_ids)
        if ids.ndim != 1 or (ids.dtype.kind not in "iu" and len(ids)):
            raise ValueError(f"env_ids must be a list of integers, got {env_ids!r:.80}")
        ids = np.ascontiguousarray(ids, np.int64)
        envs = self._pool.dispatcher.free_envs(ids, self._pending)
        if envs is None:
            grouped = "; those that step together go together, in order" if len(self._all) < self.num_envs else ""
            raise ValueError(
                f"env_ids must be from 0 to {self.num_envs - 1}, and each env must come back from recv() before its "
                f"next action{grouped}; got {ids}"
            )
        self._check_running(ids)
        self._submit(envs, self._rows_for(envs), actions)
        self._pending[envs] = True
        self._waiting += len(ids)

    @guarded
    def recv(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info, np.ndarray]:
        """Wait for the first `batch_size` envs to finish. Return what `step` would for them, and then their ids."""
        if self._waiting < self.batch_size:
            raise RuntimeError(
                f"recv() needs {self.batch_size} envs under way and {self._waiting} are: "
                "call async_reset() or send() first"
            )
        pool = self._pool
        start = self._next
        if self.batch_size == self.num_envs:
            pool.wait()
            envs = self._all
            self._rows = start + self._starts
        else:
            envs = pool.dispatcher.take_rows(start, self.batch_size, pool.check)
            self._scattered = True
        self._next = (start + self.batch_size) % (2 * self._half)
        self._pending[envs] = False
        self._waiting -= self.batch_size
        return (*self._results(start, envs), pool.dispatcher.slots_of(envs))

    def _rows_for(self, envs: np.ndarray) -> np.ndarray | None:
        return self._next + self._starts[envs] if self.batch_size == self.num_envs else None

    def _settle(self) -> None:
        """Let the steps under way finish, and forget them."""
        self._pool.wait()
        self._pending[:] = False
        self._waiting = 0
        self._awaited = None
        self._rows = self._starts
        self._next = self._half
        self._pool.dispatcher.rewind(self._half)

    def _hand_over(self, collector: object, is_paced: bool) -> bool:
        """Ready the pool for a rollout. Return True if the envs must be reset, as they cannot carry on."""
        if self._waiting or self._awaited:
            self._pool.wait()
            self._pool.dispatcher.results(self._all)  # for the variable-size observations
        self._settle()
        restart = self._scattered or (self._pool.traits.holds and collector is not self._collector)
        self._collector = collector
        # Envs that go at their own pace are left in the middle of a step, so any other use of them begins with a reset.
        self._started = not is_paced
        self._scattered = is_paced
        return restart

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if np.ndim(seed) == 0:
            return list(range(whole("seed", seed, 0), int(seed) + self.num_envs))
        if len(seed) != self.num_envs:
            raise ValueError(f"a list of seeds must have one for each of the {self.num_envs} envs, got {len(seed)}")
        return [None if each is None else whole("seed", each, 0) for each in seed]

    def _checked_mask(self, mask: object) -> np.ndarray:
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a numpy array of bool, got {mask!r:.80}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(f"reset_mask must have shape ({self.num_envs},) and at least one True, got {mask!r:.80}")
        if not mask.all() and (self._scattered or self._waiting or self._awaited or not self._started):
            raise RuntimeError("reset_mask needs every env's last observation: use it after reset() or step()")
        return mask

    def _check_running(self, ids: np.ndarray | None) -> None:
        if self._awaited:
            self._require_awaited(None)
        if not self._started:
            raise gym.error.ResetNeeded("call reset() or async_reset() before stepping")
        if self.autoreset_mode is AutoresetMode.DISABLED:
            finished = np.flatnonzero(~self._pool.buffers.acting())
            if len(finished) and len(finished := finished if ids is None else np.intersect1d(finished, ids)):
                raise gym.error.ResetNeeded(f"envs {finished.tolist()} have finished: reset them with a reset_mask")

    def _observations(self, start: int, count: int) -> Any:
        leaves: list[object] = []
        for array in self._pool.obs:
            view = array[start : start + count]
            leaves.append(tuple(view) if view.dtype.hasobject else view.copy() if self.copy else view)
        return nest(self._pool.layout.ring_tree, leaves)

    def _infos(self, payloads: list[tuple[int, list[Info]]], envs: np.ndarray) -> Info:
        """Batch the infos of `envs`. Each of `payloads` is an env's first row in the batch, and its infos."""
        if not payloads:
            return {}
        if self._pool.traits.autoreset_mode is None:
            infos = batch_infos(payloads, self._add_info)
            return infos if len(envs) == self.num_envs else _first(infos, len(envs))
        ends = self._widths[envs].cumsum()  # each of these envs batches its own infos
        spans = [slice(start, ends[ends.searchsorted(start, "right")]) for start, _ in payloads]
        return join_infos(
            [(span, info) for span, (_, own) in zip(spans, payloads, strict=True) for info in own], ends[-1]
        )

    def _results(self, start: int, envs: np.ndarray) -> StepResult:
        is_joined = self._pool.traits.autoreset_mode is not None  # Joining the infos copies them.
        rewards, terminated, truncated, payloads = self._pool.dispatcher.results(envs, is_joined)
        return self._observations(start, len(rewards)), rewards, terminated, truncated, self._infos(payloads, envs)

    @guarded
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return each env's result of the method `name` with `args` and `kwargs`, or its value of that attribute."""
        return self._pool.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each env's value of the attribute `name`."""
        return self.call(name)

    @guarded
    def set_attr(self, name: str, values: Any) -> None:
        """Set the attribute `name`. A list or tuple of `values` gives each env its own; anything else goes to all."""
        self._pool.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        """Return each env's rendering."""
        return self.call("render")

    np_random = property(lambda self: self.call("np_random"))
    np_random_seed = property(lambda self: self.call("np_random_seed"))

    def close_extras(self, graceful: bool = True, **kwargs: Any) -> None:
        """Close the envs, from any thread. A thread that is waiting for them gets a ClosedEnvironmentError."""
        self._closing.set()
        with self._in_use:
            self.closed = True
            self._pool.close(graceful)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.close(graceful=kind is None)


def _with_masks(infos: Info, rows: np.ndarray) -> Info:
    """Add gymnasium's `_key` mask, true in `rows`, for each key that a batched env or a game gave without one."""
    masks = {f"_{key}": rows.copy() for key in infos if not str(key).startswith("_")}
    nested = {key: _with_masks(value, rows) for key, value in infos.items() if isinstance(value, dict)}
    return masks | infos | nested


def _first(infos: Info, count: int) -> Info:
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
    batched: bool = False,
) -> VectorEnv:
    """Return a gymnasium VectorEnv whose envs step in forked workers and write into shared memory.

    Args:
        env: A gymnasium or PettingZoo id, "module:Id", "module:factory", "file.py:factory", a factory, or a list of
            them with one for each env. Each agent of a PettingZoo game gets a row.
        num_envs: Number of envs, or of PettingZoo games. The default is 1, or the length of a list.
        workers: Number of processes. The default is one for each usable core; 0 steps the envs in this process.
        batch_size: Number of envs that `recv` waits for. The default is all of them.
        copy: Whether observations are copied. Otherwise they are views, valid until the next `step`, `reset` or `recv`.
        autoreset_mode: When a finished env is reset, as in gymnasium. A batched env keeps its own mode, and a game
            always resets in the same step.
        env_kwargs: Keyword arguments for `gymnasium.make` or for the factory.
        pin: Whether each worker is bound to one core.
        stall_limit: Seconds that one call of an env may take. After that, a WorkerError shows the env's stack.
        batched: Whether each worker builds one gymnasium VectorEnv for its share of `num_envs`, as
            `factory(num_envs=k)` or from the id's `vector_entry_point`.
    """
    factories = factories_for(env, num_envs, env_kwargs, batched)
    mode = AutoresetMode(autoreset_mode)
    workers = cpu_count() if workers is None else whole("workers", workers, 0)
    batch_size = None if batch_size is None else whole("batch_size", batch_size)

    def ring_rows(size: int) -> int:
        batch = batch_size or size
        if batch > size:
            raise ValueError(f"batch_size must be at most num_envs, {size}; got {batch}")
        return 2 * ceil_div(size, batch) * batch  # so that no batch wraps around the ring

    options = Options(batched=batched)
    pool = Pool(factories, workers, options=options, pin=pin, stall_limit=stall_limit, ring_rows=ring_rows)
    try:
        return VectorEnv(pool, batch_size, copy, mode)
    except BaseException:
        pool.close()
        raise
