"""CPU processes act with the newest published weights and fill a replay memory, while one trainer learns.

The trainer uses CUDA where there is one. This is DQN on Catch, built from the public parts.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

import asyncrl
from asyncrl.torch import publish, pull, state_arrays

ENV, ENVS, ACTORS = "asyncrl/Catch-v0", 8, 2


def network() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(400, 128), nn.ReLU(), nn.Linear(128, 3))


def new_memory(actors: int) -> asyncrl.ReplayMemory:
    return asyncrl.ReplayMemory(50_000, obs=((1, 20, 20), "uint8"), streams=actors * ENVS, gamma=0.9, alpha=0.5)


def play(q: nn.Module, epsilon: float, seed: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Transitions for ever. Catch is never truncated, so no episode's last observation is needed."""
    with asyncrl.make_vec(ENV, num_envs=ENVS, workers=0, autoreset_mode="SameStep") as envs:
        obs, _ = envs.reset(seed=seed)
        while True:
            best = q(torch.from_numpy(obs) / 255).argmax(1).numpy()
            actions = np.where(np.random.rand(ENVS) < epsilon, np.random.randint(3, size=ENVS), best)
            next_obs, rewards, terminated, truncated, _ = envs.step(actions)
            yield obs, actions, rewards, next_obs, terminated, truncated
            obs = next_obs


def act(rank: int, memory: asyncrl.ReplayMemory, store: asyncrl.Store) -> None:
    q, version = network(), -1
    for step, transitions in enumerate(play(q, 0.3, rank * ENVS)):
        memory.add(*transitions, streams=rank * ENVS + np.arange(ENVS))
        if step % 20 == 19:  # waiting for new weights also keeps the actors from running far ahead
            version = pull(store, q, newer_than=version)


def sample(memory: asyncrl.ReplayMemory, device: str) -> dict[str, torch.Tensor]:
    batch = {name: torch.from_numpy(array).to(device) for name, array in memory.sample(128).items()}
    return batch | {"obs": batch["obs"] / 255, "next_obs": batch["next_obs"] / 255}


def learn(memory: asyncrl.ReplayMemory, store: asyncrl.Store, updates: int = 2500) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q = network().to(device)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3)
    for update in range(updates):
        if update % 50 == 0:
            target = copy.deepcopy(q).requires_grad_(False)
        batch = sample(memory, device)
        wanted = batch["reward"] + batch["discount"] * target(batch["next_obs"]).amax(1)
        errors = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - wanted
        optimizer.zero_grad()
        (batch["weight"] * errors.square()).mean().backward()
        optimizer.step()
        memory.update_priorities(batch["index"].cpu(), errors.detach().abs().cpu() + 0.01)
        if update % 10 == 9:
            publish(store, q)


def score(store: asyncrl.Store) -> float:
    pull(store, q := network())
    steps = [transitions for _, transitions in zip(range(180), play(q, 0, 100), strict=False)]
    return float(np.concatenate([rewards[terminated] for _, _, rewards, _, terminated, _ in steps]).mean())


if __name__ == "__main__":
    torch.set_num_threads(1)
    with new_memory(ACTORS) as memory, asyncrl.Store(state_arrays(network())) as store:
        with asyncrl.Workers(act, count=ACTORS, args=(memory, store), seed=1):
            learn(memory, store)
        print("mean return", score(store))
