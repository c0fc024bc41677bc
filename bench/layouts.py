"""What a learner pays whatever its share, and how well the layout's cost model foretells it."""

import contextlib
import io
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import asyncrl
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices.shared_peers import SharedPeers, meeting_place
from asyncrl.train.costs import USUAL, Costs, Sizes, fastest, with_learners, with_trainer
from asyncrl.train.layout import Workload
from bench import parts
from bench.harness import ROWS, Table
from bench.report import PAGE, publish

CARTPOLE, HOPPER = "CartPole-v1", "Hopper-v5"
CORES = 2, 4, 16, 64
SCALING = PAGE.with_name("scaling.md")


class Alone(SharedPeers):
    """One of several learners, without the others. It does all of its own work at a meeting, and never waits."""

    def __init__(self, place: SharedArrays, rank: int) -> None:
        super().__init__(place, rank, 0)
        self._memory = torch.zeros(1 << 24, dtype=torch.uint8)

    def _spare(self, tensor: Tensor) -> Tensor:
        """Return what a meeting may overwrite in place of `tensor`, since the others' rows hold nothing."""
        return self._memory[: tensor.nbytes].view(tensor.dtype)

    def meet(self) -> None:
        self._sizes[self._turn] = self._sizes[self._turn, self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        super().sum(self._spare(tensor))
        return tensor

    def spread(self, tensor: Tensor, own: slice, wanted: slice) -> None:
        super().spread(self._spare(tensor), own, wanted)

    def total(self, number: int) -> int:
        super().total(number)
        return number * self.size

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def gather_tensor(self, tensor: Tensor) -> list[Tensor]:
        super().gather_tensor(tensor)
        return [tensor] * self.size


def rate(env: str, algo: str, seconds: float, **settings: Any) -> float:
    """Return the steps a second of a run, from its second second on, and once any replay memory has started."""
    rows: list[dict[str, Any]] = []
    settings = {"log_seconds": 0.25, "device": "cpu"} | ({"replay_start": 256} if algo == "sac" else {}) | settings
    with contextlib.redirect_stderr(io.StringIO()):
        asyncrl.run(
            env, algo=algo, seed=1, steps=10**9, time_limit=1 + seconds, settings=settings, callback=rows.append
        )
    first = next(row for row in rows if row["seconds"] >= 1)
    return (rows[-1]["steps"] - first["steps"]) / (rows[-1]["seconds"] - first["seconds"])


def share(env: str, algo: str, seconds: float, rank: int, learners: int = 16, num_envs: int = 16) -> float:
    """Return the steps a second that all the learners would make, if none were slower than this one."""
    with (
        meeting_place(learners) as place,
        mock.patch("asyncrl.train.run.peers_from_environment", return_value=Alone(place, rank)),
        mock.patch("asyncrl.train.league.League.restore"),  # There is no rank 0 to take the first weights from.
    ):
        return rate(env, algo, seconds, workers=0, num_envs=num_envs // learners)


def shares() -> None:
    """The slowest of three learners counts, since they have different parts of the optimizer's work."""
    for algo, bar in (("ppo", 8), ("sac", 4)):
        trials = {f"learner {rank} of 16": partial(share, HOPPER, algo, 2, rank) for rank in (0, 5, 15)}
        trials["serial"] = partial(rate, HOPPER, algo, 2, workers=0)
        table = Table(f"{algo} on {HOPPER}, with each learner timed alone: steps/s of the whole run", trials, 3)
        table.ratio(min(list(trials)[:-1], key=table.median), ["serial"], bar)


class Found(Exception):
    pass


def sizes_of(env: str, algo: str, **settings: Any) -> Sizes:
    def stop(settings: Any, chosen: Any, work: Workload, machine: Any) -> None:
        raise Found(work.sizes)

    try:
        with mock.patch("asyncrl.train.run.choose_layout", stop):
            asyncrl.run(env, algo=algo, settings=settings)
    except Found as found:
        return found.args[0]
    raise AssertionError("the run chose no layout")


def fitted_costs() -> Costs:
    """Fit the model to serial runs on CartPole whose sizes lie far apart, and to the meetings of two learners."""
    shapes = [(2, 256, 1, 64), (8, 8, 1, 64), (8, 32, 16, 64), (32, 32, 4, 64), (32, 64, 2, 256), (256, 16, 2, 128)]
    fitted = Costs._fields[:4]
    nothing = Costs(*[0] * len(Costs._fields))
    rows = []
    for shape in shapes:
        settings = dict(zip(("num_envs", "rollout", "minibatches"), shape, strict=False)) | {"hidden": shape[3:] * 2}
        sizes = sizes_of(CARTPOLE, "ppo", **settings)._replace(env_seconds=0)
        seconds = sizes.envs * sizes.steps / rate(CARTPOLE, "ppo", 1, workers=0, **settings)
        counts = [with_trainer(sizes, 0, True, nothing._replace(**{name: 1})) for name in fitted]
        rows.append(np.array([*counts, sizes.envs * sizes.steps]) / seconds)  # The last is for the env's own step.
    units = np.max(rows, 0)
    solution = np.linalg.lstsq(rows / units, np.ones(len(rows)))[0] / units
    least, large = (parts.meeting_microseconds(size) * 1e-6 for size in (1, 40_000))
    return Costs(*solution[:4].tolist(), least, (large - least) / 40_000)


def costs() -> None:
    print("\n## The cost model: seconds here, and in asyncrl/train/costs.py")
    for name, here, usual in zip(Costs._fields, fitted_costs(), USUAL, strict=True):
        print(f"{name:44} {here:<10.2g} {usual:.2g}")
    projections = []
    ways: dict[str, dict[str, int]] = {
        "serial": {"workers": 0},
        "trainer": {"workers": 1},
        "2 learners": {"learners": 2},
    }
    for env, algo in ((CARTPOLE, "ppo"), (CARTPOLE, "dqn"), (HOPPER, "ppo"), (HOPPER, "sac")):
        table = Table(f"{algo} on {env}: steps/s", {way: partial(rate, env, algo, 2, **ways[way]) for way in ways}, 1)
        sizes = sizes_of(env, algo)
        seconds = with_trainer(sizes, 0, True), with_trainer(sizes, 1, True), with_learners(sizes, 2)
        for way, cells, foretold in zip(list(ways)[1:], ROWS[-2:], seconds[1:], strict=True):
            cells[-1] = (
                f"{table.median(way) / table.median('serial'):.2f}× serial; the model says {seconds[0] / foretold:.2f}×"
            )
            print(f"  {way}: {cells[-1]}")
        projected = [fastest(sizes, cores, sizes.envs, min(cores - 1, sizes.envs), True) for cores in CORES]
        projections.append(
            [f"`{algo}`, {env}", *(f"{seconds[0] / least:.1f}× ({count})" for count, least in projected)]
        )
        print(f"  projected for {CORES} cores: {', '.join(projections[-1][1:])}")
    publish("projections", ["run", *(f"{cores} cores" for cores in CORES)], projections, SCALING)
