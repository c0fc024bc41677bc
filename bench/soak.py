"""`make soak`: kills at seeded random moments, samplers opened and closed, and memory over a long run."""

import gc
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import asyncrl
from asyncrl.cli import (
    launch,  # noqa: F401 (imported before the forks, which then start at once)
    main,
)
from asyncrl.runs import checkpoint
from tests.support import descendants, in_session, named_segments, open_resources

LIMIT_SECONDS = 3
SIGNALS = signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT


def within_limit(condition) -> bool:
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def start(algo: str, folder: Path) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        saving = "--set=checkpoint_seconds=0", "--set=log_seconds=0.02"  # so that many kills land in a save
        main(
            [
                "run",
                "CartPole-v1",
                "--algo",
                algo,
                "--workers=2",
                "--steps=1e12",
                "--auto-resume",
                f"--out={folder}",
                *saving,
            ]
        )
    finally:
        os._exit(0)


def saved_steps(folder: Path) -> int:
    for path in folder.glob("best.pt"):
        checkpoint.read(path)
    return checkpoint.read(folder / "latest.pt")["monitor"]["steps"] if (folder / "latest.pt").exists() else -1


def kills(count: int) -> int:
    """Each algorithm's run is killed and resumed over and over, from start-up to mid-run."""
    rng, found, segments = random.Random(0), Counter(hangs=0, leaks=0, lost_checkpoints=0), named_segments()
    with tempfile.TemporaryDirectory() as root:
        steps = dict.fromkeys(("a3c", "ppo", "dqn"), -1)
        for trial in range(count):
            algo, victim, number = (
                rng.choice(list(steps)),
                rng.choice(["parent", "group", "child"]),
                rng.choice(SIGNALS),
            )
            pid, pick = start(algo, Path(root, algo)), rng.random()
            time.sleep(rng.uniform(0.01, 0.8))
            # While the run only reads its env's spaces, a child's death may come too late to matter.
            family = descendants(pid) if victim == "child" else []
            with suppress(ProcessLookupError):
                if len(family) > 2:
                    os.kill(family[int(pick * len(family))], signal.SIGKILL)
                else:
                    (os.killpg if victim == "group" else os.kill)(pid, number)
            faults = {"hangs": not within_limit(lambda pid=pid: os.waitpid(pid, os.WNOHANG)[0])}
            faults["leaks"] = not within_limit(lambda pid=pid: not in_session(pid)) or bool(named_segments() - segments)
            for left in in_session(pid):
                os.kill(left, signal.SIGKILL)
            segments = named_segments()
            try:
                before, steps[algo] = steps[algo], saved_steps(Path(root, algo))
                faults["lost_checkpoints"] = steps[algo] < before
            except OSError:
                faults["lost_checkpoints"] = True
            found.update(faults)
            if any(faults.values()):
                print(f"  trial {trial}, {algo}, {number.name} to the {victim}: {faults}", flush=True)
    print(f"{count} kills: {dict(found)}; the runs reached {steps}", flush=True)
    return found.total() + sum(reached <= 0 for reached in steps.values())


def samplers(count: int) -> int:
    def cycle() -> tuple[int, int]:
        with asyncrl.make_vec("CartPole-v1", num_envs=4, workers=2) as envs:
            envs.reset()
            envs.step([0] * 4)
        return open_resources()

    gc.disable()  # closing must be enough
    seen = {cycle() for _ in range(count)}
    gc.enable()
    print(
        f"{count} samplers: (descriptors, mappings) {seen}, processes left {len(descendants(os.getpid()))}", flush=True
    )
    return len(seen) - 1 + len(descendants(os.getpid()))


def memory(algo: str, steps: int) -> int:
    def measure(row: dict) -> None:
        if row["steps"] >= steps * (1 + 9 * len(sizes)) and len(sizes) < 2:
            texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (os.getpid(), *descendants(os.getpid())))
            sizes.append(sum(int(text.split("Pss:")[1].split()[0]) for text in texts) / 1000)

    sizes: list[float] = []
    asyncrl.run("CartPole-v1", algo=algo, steps=20 * steps, callback=lambda row: measure(row) or len(sizes) == 2)
    growth = sizes[1] / sizes[0] - 1
    print(f"{algo}: PSS {sizes[0]:.0f} MB at {steps:,} steps, {sizes[1]:.0f} MB at ten times that ({growth:+.1%})")
    return abs(growth) > 0.05


if __name__ == "__main__":
    sys.exit(bool(kills(200) + samplers(500) + memory("a3c", 150_000) + memory("ppo", 50_000)))
