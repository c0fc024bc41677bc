"""Training: steps a second, and seconds to a score. asyncrl always runs as its command line does."""

import contextlib
import io
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

from asyncrl.cli import main
from asyncrl.core.host import cpu_count
from bench import sampling
from bench.harness import Contender, Table, meter
from bench.peers import fastest, samplers, trainers

CARTPOLE, CATCH, PONG = "CartPole-v1", "asyncrl/Catch-v0", "PongNoFrameskip-v4"
NATURE = "frame_size=84 convs=(32,8,4),(64,4,2),(64,3,1) image_features=512 normalize_obs=false"
TEXTBOOK_SAC = "preset=vector normalize_returns=false temperature=0.2 replay_start=1"


def ours(
    env: str, algo: str, target: float | None, limit: float, settings: str = "", *flags: str, seed: int = 1
) -> Any:
    command = [env, "--algo", algo, "--seed", str(seed), "--time-limit", str(limit), "--json", *flags]
    command += [f"--set={pair}" for pair in (f"target_return={target}", *settings.split())]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        if status := main(["run", f"--out={folder}", *command]):
            sys.exit(status)
    row = json.loads(out.getvalue())
    if target is None:
        return {"value": row["steps_per_second"], "steps": row["steps"]}
    late = {} if row["reached_target"] else {"note": f"seed {seed} stopped at a mean of {row['mean_return']:.1f}"}
    return {"value": row["seconds"], "steps": row["steps"], "arrived": row["reached_target"], **late}


def usual_a3c(*args: Any, **kwargs: Any) -> Any:
    from bench.peers import a3c

    return a3c.train(*args, **kwargs)


def bare_rate(name: str, count: int) -> float:
    measure = samplers.bare(name, count)
    return statistics.fmean(measure() for _ in range(10))


def throughput() -> None:
    trials = {
        "asyncrl a3c": partial(ours, CARTPOLE, "a3c", None, 3),
        "the usual PyTorch A3C": partial(usual_a3c, CARTPOLE, None, 3),
        "bare env stepping": partial(bare_rate, CARTPOLE, 64),
    }
    table = Table("Training on CartPole-v1: steps/s", trials, 3)
    table.ratio("asyncrl a3c", ["the usual"], 35)
    table.ratio("asyncrl a3c", ["bare"], 0.55)


def dqn() -> None:
    for env in (CARTPOLE, CATCH):
        trials = {
            "asyncrl dqn": partial(ours, env, "dqn", None, 4, "dueling=false double=false"),
            "Stable-Baselines3 DQN": partial(trainers.sb3_dqn, env, 4),
        }
        Table(f"DQN on {env}: steps/s", trials, 3).ratio("asyncrl dqn", ["Stable"], 2)


def lstm() -> None:
    trials = {
        "asyncrl ppo with lstm=64": partial(ours, CARTPOLE, "ppo", None, 2, "lstm=64"),
        "asyncrl ppo without": partial(ours, CARTPOLE, "ppo", None, 2),
        "sb3-contrib RecurrentPPO": partial(trainers.sb3_recurrent_ppo, CARTPOLE, 2),
    }
    table = Table(f"PPO with an LSTM on {CARTPOLE}: steps/s", trials, 3)
    table.ratio("asyncrl ppo with lstm=64", ["asyncrl ppo without"], 0.5)
    table.ratio("asyncrl ppo with lstm=64", ["sb3"], 5)


def sac() -> None:
    """One update for each step from the start, so steps a second are updates a second."""
    env = "HalfCheetah-v5"
    trials = {"asyncrl sac": partial(ours, env, "sac", None, 4, f"{TEXTBOOK_SAC} device=cpu")}
    trials |= {f"Stable-Baselines3 SAC, {n} threads": partial(trainers.sb3_sac, env, 4, n) for n in (1, 2)}
    Table(f"SAC on {env}: updates/s", trials, 3).ratio("asyncrl sac", ["Stable"], 2)


def product_limit() -> float:
    """Return the steps a second that all the cores could make if the products of `batched_ppo` were all the work."""
    import torch

    torch.set_num_threads(1)
    x, weight, y = torch.randn(512, 64), torch.randn(64, 64), torch.empty(512, 64)
    measure = meter(lambda: torch.mm(x, weight, out=y), 512 * 64 * 64)
    actor, critic, first = 4 * 64 + 64 * 64 + 64 * 2, 4 * 64 + 64 * 64 + 64, 4 * 64
    # The actor acts. Both give the targets, and then make a pass forward and two back, but none to the observation.
    return cpu_count() * measure() / (actor + 4 * (actor + critic) - 2 * first)


def batched_ppo() -> None:
    settings = "num_envs=1024 rollout=16 epochs=1 minibatches=8 steps=1e8"
    trials = {
        "batched": partial(ours, CARTPOLE, "ppo", None, 3, f"{settings} batched=true"),
        "one env at a time": partial(ours, CARTPOLE, "ppo", None, 3, settings),
        "rejax (gymnax's CartPole, in JAX)": partial(fastest.rejax_rate, 3),
        "the matrix products alone": partial(product_limit),
    }
    table = Table(f"PPO on CartPole-v1 with {settings}: steps/s", trials, 3)
    for peer, bar in (("one env", 4), ("rejax", 2), ("the matrix", 0.5)):
        table.ratio("batched", [peer], bar)


def batched_learning() -> None:
    ways = "batched", "one env at a time"
    trials = {way: partial(ours, CARTPOLE, "ppo", 475, 60, f"batched={way == 'batched'}") for way in ways}
    for envs, steps, epochs in ((128, 32, 2), (32, 32, 4)):  # asyncrl's two presets
        config = {"num_envs": envs, "num_steps": steps, "num_epochs": epochs, "num_minibatches": 4}
        trials[f"rejax, {envs} envs"] = partial(fastest.rejax_cartpole, 475, 10, learning_rate=3e-3, **config)
    table = Table("PPO on CartPole-v1 with no other flags: seconds to 475", trials, 3, seeded=True)
    table.ratio("batched", ["one env"], 2, sooner=True)
    table.ratio("batched", ["rejax"], sooner=True)


def pendulum() -> None:
    trials = {"asyncrl sac": partial(ours, "Pendulum-v1", "sac", -200, 30)}
    for name, peer in (("RLtools", fastest.rltools_pendulum), ("SBX", fastest.sbx_pendulum)):
        trials |= {f"{name}, an update every {n} steps": partial(peer, -200, 30, n) for n in (4, 8)}
    table = Table("SAC on Pendulum-v1: seconds to a mean of -200", trials, 3, seeded=True)
    table.ratio("asyncrl sac", ["RLtools", "SBX"], 2, sooner=True)


def learners() -> None:
    for env, algo in (("Hopper-v5", "ppo"), ("Walker2d-v5", "ppo"), (PONG, "impala")):
        trials = {way: partial(ours, env, algo, None, 4, way) for way in ("learners=2", "workers=0")}
        Table(f"{algo} on {env}: steps/s", trials, 3).ratio("learners=2", ["workers=0"], 1.7)


def learning_in_parts() -> None:
    """The steps to a score should not depend on the number of learners. The seconds do, if they outnumber the cores."""
    for env, target in ((CARTPOLE, 475), ("Acrobot-v1", -100)):
        trials = {f"{n} learners": partial(ours, env, "ppo", target, 120, f"learners={n}") for n in (1, 2, 8)}
        Table(f"PPO on {env}: seconds to a mean of {target}", trials, 3, seeded=True)


def hopper() -> None:
    trials = {"asyncrl ppo": partial(ours, "Hopper-v5", "ppo", 2000, 600)}
    seconds = Table("Hopper-v5: seconds to a mean of 2,000", trials, 3, seeded=True).median("asyncrl ppo")
    peer = {"Stable-Baselines3 PPO": partial(trainers.sb3_hopper, 2000, 5 * seconds)}
    Table(f"The same, stopped at five times that ({5 * seconds:.0f} s)", peer, 1)


def lag() -> None:
    for env, target in ((CARTPOLE, 475), ("Acrobot-v1", -100), ("Pendulum-v1", -250)):
        trials = {
            way: partial(ours, env, "ppo", target, 60, f"on_policy={way == 'on-policy'}")
            for way in ("lagging", "on-policy")
        }
        Table(f"PPO on {env}: seconds to a mean of {target}", trials, 3, seeded=True)


def ranks() -> None:
    env, settings = "bench/envs.py:Sleepy", "num_envs=8 rollout=8 workers=2"
    flags = "--env-arg=seconds=0.005", "--env-arg=chance=1", "--ranks"
    trials = {f"{n} ranks": partial(ours, env, "impala", None, 4, settings, *flags, str(n)) for n in (4, 1)}
    Table("IMPALA on an env that sleeps 5 ms a step: steps/s", trials, 3).ratio("4 ranks", ["1 ranks"], 3.4)


def cartpole() -> None:
    trials = {
        "asyncrl a3c": partial(ours, CARTPOLE, "a3c", 475, 60),
        "the usual PyTorch A3C": partial(usual_a3c, CARTPOLE, 475, 90),
        "asyncrl ppo": partial(ours, CARTPOLE, "ppo", 475, 60),
        "Stable-Baselines3 PPO, tuned": partial(trainers.sb3_ppo, 475, 120),
    }
    table = Table("CartPole-v1: seconds to a mean of 475", trials, 3, seeded=True)
    table.ratio("asyncrl a3c", ["the usual"], 15, sooner=True)
    table.ratio("asyncrl ppo", ["Stable"], sooner=True)


def q_learning(algos: tuple[str, ...] = ("nstep-q", "one-step-q", "sarsa")) -> None:
    for env, target in ((CARTPOLE, 475), (CATCH, 0.9)):
        trials = {algo: partial(ours, env, algo, target, 60) for algo in algos}
        Table(f"{env}: seconds to a mean of {target}", trials, 5, seeded=True)


def dqn_learning() -> None:
    q_learning(("dqn",))


def control() -> None:
    for env, target in (("Acrobot-v1", -100), ("Pendulum-v1", -250), ("LunarLander-v3", 200)):
        trials = {algo: partial(ours, env, algo, target, 180) for algo in ("a3c", "ppo")}
        Table(f"{env}: seconds to a mean of {target}", trials, 3, seeded=True)


def timed_game(env: str, algo: str, target: float, limit: float, seed: int = 1) -> Any:
    """The time is also scaled to a machine whose bare emulator gives 6,000 steps/s, measured before and after."""
    bare = Contender(partial(bare_rate, PONG, 4))
    out = f"runs/{env.rpartition('/')[2]}-{algo}/{seed}"
    shutil.rmtree(out, ignore_errors=True)
    before = bare.turn()["value"]
    result = ours(env, algo, target, limit, "", "--out", out, seed=seed)
    speed = (before + bare.turn()["value"]) / 2
    note = f"bare {speed:,.0f} steps/s, scaled {result['value'] * speed / 6000:.0f} s. {result.get('note', '')}"
    return result | {"note": note.strip()}


def pong() -> None:
    Table(f"{PONG}: seconds to a mean of 18", {"dqn": partial(timed_game, PONG, "dqn", 18, 1200)}, 3, seeded=True)


def a3c_pong() -> None:
    trials = {"a3c": partial(timed_game, PONG, "a3c", 18, 1200)}
    table = Table(f"{PONG}: seconds to a mean of 18", trials, 3, seeded=True)
    limit = 5 * table.median("a3c")
    Table(
        f"The same, stopped at five times that ({limit:.0f} s)", {"usual A3C": partial(usual_a3c, PONG, 18, limit)}, 1
    )


def games() -> None:
    for env, target in (("ALE/Pong-v5", 15), ("ALE/Breakout-v5", 45)):
        Table(f"{env}: seconds to a mean of {target}", {"dqn": partial(timed_game, env, "dqn", target, 2400)}, 1)


def ours_on_pong(algo: str, rollout: int, epochs: int, limit: float) -> Any:
    """The last rollout is collected but not yet learnt from when time runs out, so it does not count."""
    settings = f"{NATURE} num_envs=8 rollout={rollout} epochs={epochs} minibatches=4 device=cpu threads={cpu_count()}"
    row = ours(PONG, algo, None, limit, settings)
    return row | {"value": row["value"] * (1 - 8 * rollout / row["steps"])}


def pong_trainers() -> None:
    """8 envs, the Nature network and batches of 256 for all. IMPALA makes one pass, so its peers do too."""
    for algo, rollout, epochs, steps in (("ppo", 128, 4, 4000), ("impala", 32, 1, 8000)):
        trials = {
            f"asyncrl {algo}": partial(ours_on_pong, algo, rollout, epochs, 10),
            "Stable-Baselines3 PPO": partial(trainers.sb3_pong, rollout, epochs, 10),
            "Sample Factory, synchronous": partial(trainers.sample_factory_pong, rollout, epochs, steps, False),
            "Sample Factory, asynchronous": partial(trainers.sample_factory_pong, rollout, epochs, steps, True),
        }
        Table(f"Pong on the CPU, {epochs} epochs: steps/s", trials, 3).ratio(
            f"asyncrl {algo}", ["Stable", "Sample"], 1.2
        )


def sampler_rate(count: int) -> float:
    measure = sampling.ours(PONG, count, batch_size=count // 2, copy=False)
    return statistics.fmean(measure() for _ in range(30))


def gpu() -> None:
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        print("Skipped: these need a CUDA GPU, and torch sees none.")
        return
    trials = {algo: partial(ours, PONG, algo, None, 20, "device=cuda") for algo in ("impala", "pqn", "ppo")}
    table = Table("Pong, 84×84, on CUDA: steps/s", trials | {"the sampler alone": partial(sampler_rate, 128)}, 1)
    for algo in ("impala", "pqn"):
        table.ratio(algo, ["the sampler"], 0.85)
    for env, target, limit in ((PONG, 18, 90), ("BreakoutNoFrameskip-v4", 400, 480)):
        Table(f"{env}: seconds to {target}; the bar is {limit}", {"ppo": partial(ours, env, "ppo", target, limit)}, 1)
    rate = {"sac": partial(ours, "HalfCheetah-v5", "sac", None, 20, f"{TEXTBOOK_SAC} device=cuda")}
    Table("SAC on HalfCheetah-v5: updates/s; the bar is 2,000", rate, 1)
