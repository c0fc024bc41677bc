"""The envs of one worker: building them, calling them by name, closing them, and naming the one at fault."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from asyncrl.core.checks import Mismatch, WorkerError
from asyncrl.core.child import BUSY, CALLS, STATUS_WORDS, Worker, describe, dumps, seed_globals

Factory = Callable[[], gym.Env]


class Traits(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any]
    render_mode: str | None

    def require_same(self, other: "Traits", numbers: tuple[int, int]) -> None:
        for name in ("observation_space", "action_space"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                raise Mismatch(f"the {name} of env {numbers[1]} is {theirs}, but that of env {numbers[0]} is {ours}")


class EnvHost:
    """Errors number the envs from `first_number`. `worker` is None in the user's own process."""

    def __init__(self, factories: Sequence[Factory], first_number: int, worker: Worker | None, cleanup: ExitStack):
        self.first_number, self.worker = first_number, worker
        self.status = worker.status if worker else np.zeros(STATUS_WORDS, np.int64)
        self.reset_arguments: dict[int, dict[str, Any]] = {}
        self.envs: list[gym.Env] = []
        for index, factory in enumerate(factories):
            with self._inside(index):
                env = factory()
                if not isinstance(env, gym.Env):
                    raise Mismatch(f"its factory must return a gymnasium.Env, got {env!r:.80}")
                cleanup.callback(env.close)
                self.envs.append(env)
                traits = Traits(env.observation_space, env.action_space, dict(env.metadata), env.render_mode)
                if index == 0:
                    self.traits = traits
                self.traits.require_same(traits, (first_number, first_number + index))

    @contextmanager
    def _inside(self, index: int) -> Iterator[None]:
        self.status[BUSY] = self.first_number + index + 1
        self.status[CALLS] += 1
        try:
            yield
        except Exception as error:
            raise self.blame(index, error) from error
        self.status[BUSY] = 0

    def blame(self, index: int, error: Exception) -> WorkerError:
        who = f"env {self.first_number + index}" + (f" (worker {self.worker.rank})" if self.worker else "")
        return WorkerError(f"{who}: {error}" if isinstance(error, Mismatch) else describe(who, error))

    def read_mail(self) -> None:
        """A request that fails is the caller's error to handle: the worker lives on."""
        assert self.worker
        data = self.worker.channel.recv_bytes()
        try:
            method, arguments = pickle.loads(data)
            reply = dumps((None, getattr(self, method)(*arguments)))
        except Exception as error:
            text = describe(f"worker {self.worker.rank}", error)
            error.add_note(text)
            try:
                reply = dumps((error, None))
                pickle.loads(reply)
            except Exception:
                reply = dumps((WorkerError(text), None))
        self.status[BUSY] = 0
        self.worker.send(reply)

    def prepare_reset(self, arguments: dict[int, dict[str, Any]], reseed: bool) -> None:
        self.reset_arguments = arguments
        seeds = [each["seed"] for each in arguments.values() if each["seed"] is not None]
        if seeds and reseed:
            seed_globals(*seeds)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        results = []
        for index, env in enumerate(self.envs):
            self.status[BUSY] = self.first_number + index + 1
            self.status[CALLS] += 1
            value = env.get_wrapper_attr(name)
            results.append(value(*args, **kwargs) if callable(value) else value)
        return results

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for env, value in zip(self.envs, values, strict=True):
            env.set_wrapper_attr(name, value)

    def render_first(self, wanted: bool) -> Any:
        frame = self.envs[0].render() if wanted else None
        if wanted and not isinstance(frame, np.ndarray):
            raise ValueError(f"a video needs the env's render() to return an image, got {frame!r:.80}")
        return frame
