"""Algorithms and batches made by hand, with no run around them."""

import numpy as np
import torch
from gymnasium import spaces

from asyncrl.algos import BUILT_IN, Batch
from asyncrl.devices.device import CPU, Placement
from asyncrl.devices.peers import Peers
from asyncrl.learning.batch import Ends
from asyncrl.sampler.layout import describe
from asyncrl.train.agent import build

BOX, TWO = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
# With these, an update is minus the gradient, so that a test can read the gradient off the weights.
PLAIN_STEP = {"optimizer": "rmsprop", "eps": 1e12, "lr": 1e6, "max_norm": 1e9}


def algorithm(name, observations=BOX, actions=TWO, *, model=None, on=CPU, distributed=None, seed=0, **settings):
    torch.manual_seed(seed)
    pair, placement = (describe(observations), describe(actions)), Placement(on, peers=distributed or Peers())
    made = build(BUILT_IN.get(name, name), {"native": False} | settings, pair, model, placement)
    with torch.no_grad():  # away from the start, where every action is alike and a target equals its source
        for param in made.parameters():
            param += 0.2 * torch.randn_like(param)
    return made


def rollout(length=5, envs=4, *, continuous=False, seed=0):
    """Random steps, of which some terminate and some are truncated. Also each step's true next observation."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return torch.tensor(rng.normal(size=shape), dtype=torch.float32)

    obs, ending = normal(length + 1, envs, 3), torch.tensor(rng.integers(6, size=(length, envs)))
    following = torch.where((ending == 1)[..., None], normal(length, envs, 3), obs[1:])
    batch = Batch(
        obs=[obs[:-1]],
        actions=normal(length, envs, 3) if continuous else torch.tensor(rng.integers(2, size=(length, envs, 1))),
        rewards=normal(length, envs),
        discounts=torch.where(ending == 0, 0, 0.9),
        first=torch.cat([torch.ones(1, envs, dtype=torch.bool), ending[:-1] < 2]),
        present=None,
        state=None,
        extras={"log_probs": 0.3 * normal(length, envs) - (4 if continuous else 0.7)},
        ends=Ends([torch.cat([obs[-1], following[ending == 1]])], None, (ending == 1).flatten().nonzero()[:, 0]),
    )
    return batch, following, ending < 2


def weights(module):
    return torch.cat([param.detach().flatten() for param in module.parameters()])


def gradient(loss, module):
    grads = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def learn(made, batch):
    result = made.learn(batch)
    return [result] if isinstance(result, dict) else list(result)
