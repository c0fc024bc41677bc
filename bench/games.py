"""`python -m bench.games [NAME ...]`: teams and self-play, with no flags but the players and the length.

Each is a serial run in `runs/games/NAME/SEED`, so it uses one core, and it carries on where it stopped.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import asyncrl
from asyncrl.runs.folder import read_run
from asyncrl.runs.teams import snapshots_in
from asyncrl.sampler.factories import load_object

TOYS = Path(__file__).parents[1] / "tests" / "toy_games.py"
POOL = {"pool": 8}
GAMES = 1000
GENERATOR = np.random.default_rng(0)


def train(name: str, env: str, seed: int, steps: int, cpu_seconds: float = np.inf, **settings: Any) -> Path:
    folder, start = Path("runs", "games", name, str(seed)), time.process_time()
    result = asyncrl.run(
        env,
        steps=steps,
        seed=seed,
        workers=0,
        out=folder,
        resume=True,
        settings=settings,
        callback=lambda row: time.process_time() - start > cpu_seconds,
    )
    print(f"{name}, seed {seed}: {result.steps:,} steps in {time.process_time() - start:.0f} CPU seconds", flush=True)
    return folder


def speaker_listener(seed: int) -> None:
    folder = train("speaker_listener", "mpe2.simple_speaker_listener_v4:parallel_env", seed, 2_000_000)
    for label, players in (("trained", {}), ("random", {"speaker": "random", "listener": "random"})):
        scores = asyncrl.evaluate(folder, episodes=GAMES // 2, players=players)
        print(f"  {label} pair: {scores['mean_return']:.1f} for each agent, over {scores['games']} games")


def simple_tag(seed: int) -> None:
    folder = train("simple_tag", "mpe2.simple_tag_v4:parallel_env", seed, 1_000_000, **POOL)
    for at_random in (["agent"], ["adversary"], ["agent", "adversary"]):
        players = dict.fromkeys(at_random, "random")
        scores = asyncrl.evaluate(folder, episodes=300, checkpoint="best", deterministic=True, players=players)
        means = ", ".join(f"{team} {scores[f'{team}/mean_return']:.1f}" for team in ("adversary", "agent"))
        error = scores["std_return"] / scores["games"] ** 0.5
        print(f"  {' and '.join(at_random)} at random: {means}, over {scores['games']} games (error {error:.1f})")


def makes_four(stones: np.ndarray, row: int, column: int) -> bool:
    def run_of(down: int, right: int) -> int:
        places = [(row + step * down, column + step * right) for step in (1, 2, 3)]
        return [*(0 <= y < 6 and 0 <= x < 7 and bool(stones[y, x]) for y, x in places), False].index(False)

    return any(run_of(y, x) + run_of(-y, -x) >= 3 for y, x in ((0, 1), (1, 0), (1, 1), (1, -1)))


def one_move_ahead(obs: dict[str, np.ndarray]) -> int:
    """Takes any win, or else blocks any loss, or else plays at random. Row 0 of the board is its top."""
    board, legal = obs["observation"], np.flatnonzero(obs["action_mask"])
    rows = 5 - board.sum((0, 2))
    for side in range(2):
        if urgent := [column for column in legal if makes_four(board[..., side], rows[column], column)]:
            return GENERATOR.choice(urgent)
    return GENERATOR.choice(legal)


def connect_four(seed: int) -> None:
    folder = train("connect_four", "classic/connect_four-v3", seed, 1_300_000, cpu_seconds=600, **POOL)
    saved = read_run(folder, "latest")
    names, steps = snapshots_in(saved["agent"]), saved["agent"]["pool"]["steps"]
    quarter = names[int((steps - saved["monitor"]["steps"] / 4).abs().argmin())]
    matches = {
        "against a random player": (folder, "random", True),
        "against one that looks a move ahead": (folder, one_move_ahead, True),
        f"{names[-1]} against {quarter}, both sampling": (f"{folder}@{names[-1]}", f"{folder}@{quarter}", False),
    }
    for label, (run, opponent, greedy) in matches.items():
        scores = asyncrl.evaluate(run, against=opponent, episodes=GAMES, checkpoint="best", deterministic=greedy)
        print(f"  {label}: " + "{wins} wins, {draws} draws, {losses} losses, {win_rate:.1%}".format_map(scores))


def kuhn(seed: int) -> None:
    folder = train("kuhn", f"{TOYS}:Kuhn", seed, 300_000, **POOL)
    for checkpoint in ("latest", "best"):
        with torch.no_grad():
            bets = asyncrl.load(folder, checkpoint=checkpoint).predict([torch.arange(12)])[0].softmax(1)[:, 1]
        print(f"  exploitability of {checkpoint}.pt: {load_object(f'{TOYS}:kuhn_exploitability')(bets.tolist()):.3f}")


ROWS: dict[str, tuple[Callable[[int], None], tuple[int, ...]]] = {
    "speaker_listener": (speaker_listener, (21,)),
    "simple_tag": (simple_tag, (21,)),
    "connect_four": (connect_four, (21,)),
    "kuhn": (kuhn, (21, 22, 23)),
}

if __name__ == "__main__":
    if strays := set(sys.argv[1:]) - set(ROWS):
        sys.exit(f"there is no {', '.join(strays)}; choose from {', '.join(ROWS)}")
    for row, seeds in (ROWS[name] for name in sys.argv[1:] or ROWS):
        for seed in seeds:
            row(seed)
