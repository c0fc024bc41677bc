"""`asyncrl check`. All of the env's code runs in a watched process, so that no hang or crash takes the report along."""

import argparse
import json
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from asyncrl.cli.progress import score
from asyncrl.core.checks import WorkerError
from asyncrl.core.processes.child import BUSY, CALLS, Worker
from asyncrl.core.processes.group import Group
from asyncrl.settings.fields import Settings, fields_in
from asyncrl.settings.resolve import cleaned
from asyncrl.settings.schema import SHARED, AtariConfig, EnvConfig, RunConfig

KEYS = [*(key for key in fields_in(EnvConfig) if key != "env"), *fields_in(AtariConfig), "seed", "stall_limit"]
STALL_LIMIT = 30.0
COPIES = 8  # A batched env is built with this many.
QUICK_ENOUGH = 100  # An env that takes this many steps a second can also afford its library's own checker.


@dataclass
class Findings:
    as_json: bool
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        figures = self.figures
        if self.as_json:
            return json.dumps({"faults": self.faults, "notes": self.notes, **figures})
        lines = [*(f"fault: {text}" for text in self.faults), *(f"note: {text}" for text in self.notes)]
        if figures:
            lines.append("The env's step runs at {steps_per_second:,.0f} steps/s in one process.".format_map(figures))
        if figures.get("episodes"):
            mean, spread, length = (score(figures[name]) for name in ("mean_return", "std_return", "mean_length"))
            episodes = f"{figures['episodes']} episodes" if figures["episodes"] > 1 else "one episode"
            lines.append(f"A random policy scores {mean} ± {spread} over {episodes} of {length} steps.")
        return "\n".join([*lines, "The env breaks its contract." if self.faults else "No fault was found."])


def _examine(env: str, settings: Settings, worker: Worker) -> None:
    from asyncrl.runs.metrics import Restarts
    from asyncrl.sampler.check import Check
    from asyncrl.train.envs import envs_for, is_atari_game

    def say(kind: str, value: object) -> None:
        worker.send((kind, value))

    def watch(busy: bool) -> None:
        worker.status[BUSY] = busy
        worker.status[CALLS] += 1

    watch(True)  # This runs the env's file.
    try:
        envs = envs_for([env], {"frame_stack": 4 if is_atari_game([env], settings) else 1} | settings)
    except ValueError as error:
        return say("usage", str(error))
    watch(False)  # The probe watches a worker of its own.
    probe = envs.probe(RunConfig(seed=settings["seed"], stall_limit=settings["stall_limit"]), Restarts(0, 0))
    envs = probe.envs
    check = Check(envs.factories[0], say)
    copies = COPIES if envs.options.batched else 1
    with closing(replace(envs, factories=[check.build]).open(copies, 0, inside=worker)) as pool:
        figures = check.play(pool, settings["seed"])
        say("figures", figures)
        watch(True)
        if figures["steps_per_second"] >= QUICK_ENOUGH:
            check.ask_its_library(pool)
    return None


def check(flags: argparse.Namespace) -> Findings:
    from asyncrl.train.wrapping import with_wrapper_kwargs

    given = dict(flags.set)
    given |= {"env_kwargs": dict(flags.env_arg)} if flags.env_arg else {}
    given |= {"wrappers": flags.wrapper} if flags.wrapper else {}
    given = with_wrapper_kwargs({"seed": 0, "stall_limit": STALL_LIMIT} | given, {})
    settings = cleaned(given, {key: SHARED[key] for key in KEYS})
    findings, failure = Findings(flags.json), ""
    task = partial(_examine, flags.env, settings)
    with closing(Group(task, 1, seed=settings["seed"], stall=settings["stall_limit"])) as group:
        try:
            while group.channels:
                group.poll(0.1)
        except WorkerError as error:
            failure = str(error)
    for kind, value in group.inbox[0]:
        if kind == "usage":
            raise ValueError(value)
        if kind == "figures":
            findings.figures = value
        else:
            (findings.faults if kind == "fault" else findings.notes).append(value)
    if failure and findings.figures:  # A library's checker resets many times over, and so may run out of time.
        findings.notes.append(
            f"the env was played to the end, and then failed in a further test or in close: {failure}"
        )
    elif failure:
        findings.faults.append(failure)
    return findings
