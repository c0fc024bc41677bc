"""Where a run's work is done. Outside Hogwild mode the choice changes how fast the run learns, and never what."""

from collections.abc import Collection
from typing import Literal, NamedTuple, TypeAlias

from asyncrl.settings.fields import Settings
from asyncrl.train.costs import Sizes, fastest

Pace: TypeAlias = Literal["together", "own", "watched"]  # Watched envs step together until that loses much.
LEAST_GPU_WEIGHTS = 100_000  # Below this, a launch and a wait for each inference cost more than the CPU's arithmetic.


class Workload(NamedTuple):
    """What a run's algorithm, networks and envs ask of a machine."""

    hogwild: bool = False
    weights: int = 0
    sizes: Sizes = Sizes()
    most_learners: int = 1024  # A batch cannot be divided between more.
    own_optimizer: str = ""  # The name of a `torch.optim` optimizer, which would not average its gradients.
    waits: bool = False  # A step's wall time is well above its CPU time.
    fewest_envs: int = 1  # A learner needs this many envs to have a seat for each team.


class Machine(NamedTuple):
    cores: int = 1
    ranks: int = 1
    gpu: bool = False


class Layout(NamedTuple):
    processes: int  # The forked processes that step their own envs, act and learn. With 0, the caller's process learns.
    shares: Literal["nothing", "gradients", "weights"]
    workers: int  # The forked processes that only step envs.
    overlaps: bool  # A rollout is learnt from while the next is collected. It follows from `on_policy` alone.
    device: str
    reason: str
    pace: Pace = "together"

    def __str__(self) -> str:
        if not self.processes:
            envs = f"{self.workers} env worker{'s' * (self.workers > 1)}" if self.workers else "the envs in its process"
            return f"one trainer on {self.device} with {envs}{', each env at its own pace' * (self.pace == 'own')}"
        kind = "learner" if self.shares == "gradients" else "Hogwild worker"
        return f"{self.processes} {kind}{'s' * (self.processes > 1)}"


def choose_layout(settings: Settings, chosen: Collection[str], work: Workload, machine: Machine) -> Layout:
    """Choose by sizes alone, so that a seed gives the same run again on the same machine.

    `chosen` names the settings that the user, a preset or a resumed run has given.
    """
    workers, overlaps = settings["workers"], not settings["on_policy"]
    if work.hogwild:
        return Layout(workers, "weights", 0, False, "cpu", "as asked" if "workers" in chosen else "one for each core")
    device = settings["device"]
    if device == "auto":
        device = "cuda" if machine.gpu and work.weights >= LEAST_GPU_WEIGHTS and settings["learners"] == 1 else "cpu"
    learners, reason = _learners(settings, chosen, work, machine, device)
    if work.own_optimizer and learners * machine.ranks > 1:
        raise ValueError(
            f"{work.own_optimizer} would not average its gradients with the others': use context.optimizer"
        )
    if learners > 1:
        return Layout(learners, "gradients", 0, overlaps, "cpu", reason)
    shares: Literal["nothing", "gradients"] = "gradients" if machine.ranks > 1 else "nothing"
    pace: Pace = (
        "watched" if work.waits and settings["pace"] == "together" and "pace" not in chosen else settings["pace"]
    )
    return Layout(0, shares, min(workers, settings["num_envs"]), overlaps, device, reason, pace)


def _learners(
    settings: Settings, chosen: Collection[str], work: Workload, machine: Machine, device: str
) -> tuple[int, str]:
    num_envs = settings["num_envs"]
    most = num_envs // work.fewest_envs
    obstacles = {
        "workers=0 keeps the whole run in one process": settings["workers"] == 0,
        "each of several ranks has one trainer": machine.ranks > 1,
        "a run on a GPU has one trainer": device != "cpu",
        "the envs are too few to divide": most < 2,
        "the envs wait more than they compute": work.waits,
        "learners would wait for each other's envs": settings["pace"] == "own",
    }
    if reason := _first(obstacles):
        return 1, reason
    if "learners" in chosen or "workers" in chosen or settings["threads"] > 1:
        return min(settings["learners"], most), "as the settings say"
    if machine.cores == 1 or work.own_optimizer:
        return 1, "there is one core" if machine.cores == 1 else f"{work.own_optimizer} cannot be shared"
    count, _ = fastest(
        work.sizes, machine.cores, min(most, work.most_learners), settings["workers"], not settings["on_policy"]
    )
    return count, "several learners should be no faster" if count == 1 else "which should be faster than one trainer"


def _first(reasons: dict[str, bool]) -> str:
    return next((reason for reason, holds in reasons.items() if holds), "")
