"""Hogwild A3C as it is usually written in PyTorch: one env to a process, and a graph built step by step.

CartPole has asyncrl's 64-64 networks and RMSprop. Pong has the well-known recipe: the playfield at 42×42, four
convolutions, an LSTM of 256, and Adam at 1e-4. Both use 20-step rollouts and summed losses.
"""

import time
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, multiprocessing, nn

from asyncrl.core.host import cpu_count


class Vectors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)) for n in (2, 1)
        )

    def forward(self, x: Tensor, state: Any) -> Any:
        return self.actor(x), self.critic(x), None


class Pixels(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convs = [nn.Conv2d(channels, 32, 3, 2, 1) for channels in (1, 32, 32, 32)]
        self.body = nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ELU())), nn.Flatten(0))
        self.memory, self.actor, self.critic = nn.LSTMCell(288, 256), nn.Linear(256, 6), nn.Linear(256, 1)
        for layer in (*convs, self.actor, self.critic):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        for head, size in ((self.actor, 0.01), (self.critic, 1.0)):
            head.weight.data *= size / head.weight.data.norm(dim=1, keepdim=True)

    def forward(self, x: Tensor, state: Any) -> Any:
        state = self.memory(self.body(x), state)
        return self.actor(state[0]), self.critic(state[0]), state


class SmallFrames(gym.ObservationWrapper):
    mean = deviation = count = 0.0

    def observation(self, screen: np.ndarray) -> np.ndarray:
        import cv2

        frame = cv2.resize(cv2.resize(screen[34:194], (80, 80)), (42, 42)).mean(2, dtype=np.float32)[None]
        self.count += 1
        self.mean += (frame.mean() - self.mean) / min(self.count, 10_000)
        self.deviation += (frame.std() - self.deviation) / min(self.count, 10_000)
        return (frame - self.mean) / (self.deviation + 1e-8)


def work(name: str, seed: int, shared: nn.Module, optimizer: Any, news: Any) -> None:
    torch.manual_seed(seed)
    env = SmallFrames(gym.make(f"ale_py:{name}", frameskip=4)) if "Pong" in name else gym.make(name)
    model, (obs, _), state, score = type(shared)(), env.reset(seed=seed), None, 0.0
    news.put((0, None))
    while True:
        model.load_state_dict(shared.state_dict())
        state, steps = state and tuple(part.detach() for part in state), []
        for _ in range(20):
            logits, value, state = model(torch.from_numpy(obs), state)
            log_probs = logits.log_softmax(0)
            probs = log_probs.exp()
            action = int(probs.multinomial(1))
            obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((log_probs[action], -(probs * log_probs).sum(), value, reward))
            score += float(reward)
            if terminated or truncated:
                break
        with torch.no_grad():
            target = 0.0 if terminated else model(torch.from_numpy(obs), state)[1]
        loss: Any = 0.0
        for log_prob, entropy, value, reward in reversed(steps):
            target = reward + 0.99 * target
            advantage = target - value
            loss = loss - log_prob * advantage.detach() - 0.01 * entropy + 0.25 * advantage.square()
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 50)
        for theirs, ours in zip(shared.parameters(), model.parameters(), strict=True):
            theirs.grad = ours.grad
        optimizer.step()
        news.put((len(steps), score if terminated or truncated else None))
        if terminated or truncated:
            (obs, _), state, score = env.reset(), None, 0.0


def train(name: str, target: float | None, limit: float, seed: int = 1) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    shared = (Pixels() if "Pong" in name else Vectors()).share_memory()
    kind, lr = (torch.optim.Adam, 1e-4) if "Pong" in name else (torch.optim.RMSprop, 7e-4)
    optimizer = kind(shared.parameters(), lr=lr)
    for param in shared.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()  # changes no weight, and makes the state that is to be shared
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.share_memory_()
    context = multiprocessing.get_context("fork")
    news = context.SimpleQueue()
    for rank in range(cpu_count()):
        context.Process(target=work, args=(name, 100 * seed + rank, shared, optimizer, news), daemon=True).start()
    news.get()
    start, steps, scores, arrived = time.perf_counter(), 0, deque[float](maxlen=100), False
    while not arrived and time.perf_counter() - start < limit:
        count, score = news.get()
        steps += count
        if score is not None:
            scores.append(score)
            arrived = target is not None and len(scores) == 100 and sum(scores) / 100 >= target
    seconds = time.perf_counter() - start
    if target is None:
        return {"value": steps / seconds, "steps": steps}
    late = {} if arrived else {"note": f"stopped at a mean of {np.mean(scores):.1f}"}
    return {"value": seconds, "steps": steps, "arrived": arrived, **late}
