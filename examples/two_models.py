"""Two models train side by side, each in its own process, on CUDA where there is one.

The agent is that of actors_and_replay.py. A dynamics model learns from the same replay memory, and follows the
agent's weights: it predicts the next screen, and the value that the agent's newest version gives it.
"""

import torch
from actors_and_replay import act, learn, network, new_memory, sample
from torch import nn

import asyncrl
from asyncrl.torch import pull, state_arrays

UPDATES = 1000


def learn_dynamics(memory: asyncrl.ReplayMemory, store: asyncrl.Store) -> tuple[int, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    agent = network().to(device).requires_grad_(False)
    model = nn.Sequential(nn.Linear(403, 128), nn.ReLU(), nn.Linear(128, 401)).to(device)
    optimizer, losses, version = torch.optim.Adam(model.parameters(), lr=3e-3), [], 0
    while version < UPDATES // 10 or len(losses) < UPDATES:
        version = pull(store, agent)
        batch = sample(memory, device)
        guess = model(torch.cat([batch["obs"].flatten(1), nn.functional.one_hot(batch["action"], 3)], 1))
        truth = torch.cat([batch["next_obs"].flatten(1), agent(batch["next_obs"]).amax(1, keepdim=True)], 1)
        loss = (guess - truth)[batch["discount"] > 0].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return version, losses[-1] / losses[0]


def train(rank: int, memory: asyncrl.ReplayMemory, store: asyncrl.Store) -> object:
    return learn_dynamics(memory, store) if rank else learn(memory, store, UPDATES)


if __name__ == "__main__":
    with (
        new_memory(1) as memory,
        asyncrl.Store(state_arrays(network())) as store,
        asyncrl.Workers(act, args=(memory, store)),
        asyncrl.Workers(train, count=2, args=(memory, store), start="spawn") as models,  # spawn, for CUDA
    ):
        version, share = models.join()[1]
    print(f"followed the agent to version {version}; share of the first loss left {share}")
