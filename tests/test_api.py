"""Pins what programs rely on. A line of public-api.txt may be added, or gain an optional argument, and nothing else."""

import dataclasses
import inspect

from support import ROOT

import asyncrl
import asyncrl.torch
from asyncrl.cli.flags import parser
from asyncrl.core.ring import Writer
from asyncrl.sampler.vector import VectorEnv
from asyncrl.train.settings import CHECKS


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def describe(name, thing):
    if dataclasses.is_dataclass(thing):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
    elif thing is asyncrl.Policy:
        yield from (f"{name}.{method}{signature(getattr(thing, method))}" for method in ("act", "forward", "value"))
    else:
        yield name if thing in (asyncrl.WorkerError, Writer, VectorEnv) else f"{name}{signature(thing)}"
        for method, value in inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else ():
            if not method.startswith("_") and value.__module__.startswith("asyncrl") and method != "close_extras":
                yield f"{name}.{method}{signature(value)}"


def public_api():
    for module in (asyncrl, asyncrl.torch):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe("ring.writer()", Writer)
    yield from describe("make_vec()", VectorEnv)
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        yield from (f"asyncrl {name} {flag}" for action in command._actions for flag in action.option_strings)
    yield from (f"--set {name}" for name in CHECKS)


def test_the_public_names_signatures_flags_and_settings():
    assert list(public_api()) == (ROOT / "tests" / "fixtures" / "public-api.txt").read_text().splitlines()


def test_every_public_name_is_in_the_docs():
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in (*asyncrl.__all__, *asyncrl.torch.__all__) if name not in docs] == []
