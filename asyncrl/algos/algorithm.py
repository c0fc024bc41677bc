"""The interface of every algorithm, built in or the user's."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

from torch import Tensor, nn

from asyncrl.algos.batch import Batch
from asyncrl.algos.context import Context
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State

Stats: TypeAlias = dict[str, Tensor | float]
Presets: TypeAlias = Mapping[str, Mapping[str, object]]
Method = TypeVar("Method", bound=Callable[..., Any])


class Algorithm(nn.Module):
    """A subclass sets `self.policy` in its constructor, and writes `learn`.

    Its modules, parameters and buffers are moved to the run's device and checkpointed, as is all that the context made.

    Attributes:
        Config: a dataclass whose fields are the algorithm's own `--set` keys.
        presets: values for any setting, under "all" or a preset's name. They go on top of those of the base class.
        hogwild: runs in Hogwild mode, where each worker acts and learns, instead of in trainer mode.
        recurrent: can learn with the `lstm` setting.
        policy: what acts, and what `evaluate`, `load` and an export get.

    Args:
        config: an instance of `Config`.
        context: makes whatever depends on where the run is.
    """

    @dataclass(frozen=True)
    class Config:
        pass

    presets: ClassVar[Presets] = {}
    hogwild: ClassVar[bool] = False
    recurrent: ClassVar[bool] = True
    policy: Policy

    def __init__(self, config: Any, context: Context) -> None:
        super().__init__()
        self.config = config
        self.context = context

    def act(self, obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        """Raw actions [N, K], the next state, and anything [N, ...] to find in `Batch.extras`. No gradient is kept.

        By default it samples from the policy, and records "log_probs" if there are any.

        Args:
            obs: the leaves of N raw observations, and then the action mask if there is one.
            state: the LSTM's, or None.
        """
        policy = self.policy
        outputs, state = policy.predict(obs, state)
        actions, log_probs = policy.distribution.sample(outputs)
        return actions, state, {} if log_probs is None else {"log_probs": log_probs}

    def learn(self, rollout: Batch) -> Stats | Iterator[Stats]:
        """Returns named scalars, which become metrics. With several updates to make, it yields them after each one,
        and the envs step in between. A tensor is averaged over a row of metrics; a number is logged as it last was.

        Args:
            rollout: the newest steps. They are already in the replay memory, if there is one.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a learn(self, rollout) method")


def captured(method: Method) -> Method:
    """Lets a method of an algorithm be replayed as a CUDA graph, as the `graphs` setting allows.

    Args:
        method: does the same tensor work at every call with the same shapes and other arguments. Its Python does
            not run on a replay, so whatever changes between calls must be a tensor.
    """

    @functools.wraps(method)
    def call(self: Algorithm, *args: Any) -> Any:
        return self.context.device.call(types.MethodType(method, self), *args)

    return cast(Method, call)
