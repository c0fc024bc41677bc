"""The interface of every algorithm, built in or the user's."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, cast

from torch import Tensor, nn

from asyncrl.learning.batch import Batch
from asyncrl.learning.context import Context
from asyncrl.learning.stats import Stats
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State
from asyncrl.settings.presets import Presets

Method = TypeVar("Method", bound=Callable[..., Any])


class Algorithm(nn.Module):
    """A subclass sets `self.policy` in its constructor, and writes `learn`.

    Its modules, parameters and buffers are moved to the run's device and checkpointed, as is all that the context made.

    Attributes:
        Config: A dataclass whose fields become the algorithm's own `--set` keys.
        presets: Values for any settings, under "all" or a preset's name. They go on top of the base class's.
        fine_tuning: Values that go on top of the presets when a run starts from trained weights, with `init`.
        hogwild: Whether the algorithm runs in Hogwild mode, where each worker both acts and learns.
        recurrent: Whether it takes the `lstm` setting, or a model with a memory.
        needs_next_obs: Whether each rollout has `Batch.next_obs`.
        explores: Whether other networks may have a say in `act`, because they only help the policy to explore.
        sees: With "slots", each rollout has `Batch.slots`, and with "state" those also hold the game's state.
        policy: The network that acts, which `evaluate`, `load` and an export get.

    Args:
        config: The run's values, as an instance of `Config`.
        context: The maker of the parts that depend on where the algorithm runs.
    """

    @dataclass(frozen=True)
    class Config:
        pass

    presets: ClassVar[Presets] = {}
    fine_tuning: ClassVar[Mapping[str, object]] = {}
    hogwild: ClassVar[bool] = False
    recurrent: ClassVar[bool] = True
    needs_next_obs: ClassVar[bool] = False
    explores: ClassVar[bool] = False
    sees: ClassVar[Literal["obs", "slots", "state"]] = "obs"
    fixed_by_weights: ClassVar[tuple[str, ...]] = ()  # A run that starts from a checkpoint keeps these of its keys.
    policy: Policy

    def __init__(self, config: Any, context: Context) -> None:
        super().__init__()
        self.config = config
        self.context = context

    @classmethod
    def _preset_exceptions(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Return replacements for those of a preset's values that do not suit the other `chosen` settings."""
        return {}

    def _updates_for(self, steps: int) -> tuple[float, float]:
        """Estimate the updates for a rollout of so many steps, and the samples in all of them, to choose a layout."""
        if self.context.replays:
            return self.context.replays[0].draws_for(steps)
        epochs, minibatches = (getattr(self.config, name, 1) for name in ("epochs", "minibatches"))
        return (
            (max(epochs * minibatches, 1), epochs * steps) if type(epochs) is type(minibatches) is int else (1, steps)
        )

    def act(self, obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        """Return [N, K] raw actions, the memory's next state, and a dict of [N, ...] tensors for `Batch.extras`.

        By default it samples from the policy, and records the actions' "log_probs". It runs without gradients.

        Args:
            obs: A list with a tensor for each leaf of N raw observations, and then the action mask if there is one.
            state: The memory's state, or None.
        """
        policy = self.policy
        outputs, state = policy.predict(obs, state)
        actions, log_probs = policy.distribution.sample(outputs)
        return actions, state, {} if log_probs is None else {"log_probs": log_probs}

    def learn(self, rollout: Batch) -> Stats | Iterator[Stats]:
        """Learn from a rollout, and return a dict of named scalars, which become metrics.

        To make several updates, yield such a dict after each of them, and the envs will step in between. A tensor is
        averaged over the updates of one row of metrics, and a Python number is logged as it last was.

        Args:
            rollout: The newest steps. They are already in the replay memory, if there is one.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a learn(self, rollout) method")

    def advise(self, metrics: Mapping[str, float]) -> list[str]:
        """Say what the algorithm's last metrics suggest, for the summary of a run that has stalled."""
        return []

    def departures(self, settings: Mapping[str, Any]) -> list[str]:
        """Name each way in which this run departs from the published algorithm, for the run's notes.

        Args:
            settings: The value of every setting of the run.
        """
        return []


def captured(method: Method) -> Method:
    """Let a method of an algorithm be replayed as a CUDA graph, as the `graphs` setting allows.

    Args:
        method: A method that does the same tensor work at every call with the same shapes and other arguments. Its
            Python code does not run on a replay, so whatever changes between calls must be a tensor.
    """

    @functools.wraps(method)
    def call(self: Algorithm, *args: object) -> object:
        return self.context.device.call(types.MethodType(method, self), *args)

    return cast(Method, call)
