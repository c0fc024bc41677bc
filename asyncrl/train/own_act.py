"""Refusing an algorithm that acts through another network than its policy, which is all that is scored and loaded."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from asyncrl.algos.algorithm import Algorithm
from asyncrl.learning.target import Target
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State
from asyncrl.train.state import stateful_objects

Act = Callable[..., tuple[Tensor, State, dict[str, Tensor]]]


class Descendants(TorchFunctionMode):
    """Follows which tensors are computed from some parameters. It keeps them alive, so that no id is reused."""

    def __init__(self, params: Collection[Tensor]) -> None:
        super().__init__()
        self.found = {id(param): param for param in params}
        self.used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(id(x) in self.found for x in tree_leaves([args, kwargs])):
            made = [x for x in tree_leaves(args[0] if func is Tensor.__setitem__ else result) if isinstance(x, Tensor)]
            self.found |= {id(x): x for x in made}
            self.used = self.used or bool(made)
        return result


def watched_act(agent: Algorithm) -> Act:
    """Return the agent's `act`. A user's is watched until it has used the policy, and from then on ever more rarely."""
    if agent.act.__module__.startswith("asyncrl."):
        return agent.act
    copies = [each.module for each in agent.modules() if isinstance(each, Target) and isinstance(each.module, Policy)]
    ours = {param for policy in (agent.policy, *copies) for param in policy.parameters()}
    # A number or a vector, such as the scale of some noise, is no network.
    others = [param for param in agent.parameters() if param not in ours and param.ndim > 1]
    learnt = {param for optimizer in agent.context.optimizers for param in optimizer.parameters()}
    has_own_optimizer = any(each.is_optimizer for each in stateful_objects(agent).values())
    only_others_learn = bool(learnt) and not has_own_optimizer and learnt.isdisjoint(ours)
    if agent.explores or not (others or only_others_learn):
        return agent.act
    calls = 0  # since the first that used the policy

    @wraps(agent.act)
    def act(obs: Obs, state: State, *slots: object) -> tuple[Tensor, State, dict[str, Tensor]]:
        nonlocal calls
        if calls.bit_count() > 1:
            calls += 1
            return agent.act(obs, state, *slots)
        with Descendants(ours) as of_policy, Descendants(others) as of_others:
            result = agent.act(obs, state, *slots)
        calls += bool(calls or of_policy.used)
        # Actions that went through numpy have no history, so it also counts which networks ran at all.
        is_left_out = not of_policy.used and (of_others.used or only_others_learn)
        if is_left_out or any(id(x) in of_others.found for x in tree_leaves(result)[:1]):
            raise ValueError(
                f"{type(agent).__name__}.act does not choose by self.policy alone, which is all that eval, load and "
                "an export get. Make the network that acts the policy, with context.policy(head, network). If the "
                "others only help to explore, and self.policy is to be scored, set explores = True in the class."
            )
        return result

    return act
