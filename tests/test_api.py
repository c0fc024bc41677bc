"""Pins what programs rely on. A line of public-api.txt may be added, or gain an optional argument, and nothing else."""

import dataclasses
import inspect
import re

import generate
from support import ROOT

import asyncrl
from asyncrl.cli.flags import parser
from asyncrl.train.user_code import BUILT_IN_FIELDS


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def public_api():
    for name, thing, methods in generate.public():
        if dataclasses.is_dataclass(thing) or hasattr(thing, "_fields"):
            yield from (f"{name}.{field}" for field in thing.__annotations__)
        elif generate.is_called(thing):
            yield f"{name}{signature(thing)}"
        elif thing is not asyncrl.Policy:
            yield name
        for method, value in methods:
            yield f"{name}.{method}{'' if isinstance(value, property) else signature(value)}"
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        yield from (f"asyncrl {name} {flag}" for action in command._actions for flag in action.option_strings)
    yield from (f"--set {name}" for name, field in BUILT_IN_FIELDS.items() if not field.constant)


def test_the_public_names_signatures_flags_and_settings():
    assert list(public_api()) == (ROOT / "tests" / "fixtures" / "public-api.txt").read_text().splitlines()


def test_the_reference_explains_every_public_name_and_argument():
    unexplained = []
    for name, thing, methods in generate.public():
        for key, function in [("", thing), *methods]:
            text = inspect.getdoc(function) or ""
            called = not isinstance(function, property) and (key or generate.is_called(thing))
            arguments = generate.signature(function).parameters if called else ()
            words = re.findall(r"`(\w+)|^ +(\w+):", f"{text}\n{inspect.getdoc(thing)}", re.MULTILINE)
            missing = set(arguments) - {word for pair in words for word in pair}
            unexplained += [(name, key, missing)] if missing or not text else []
    assert unexplained == []


def test_every_setting_and_flag_has_help():
    texts = {f"--set {name}": field.help for name, field in BUILT_IN_FIELDS.items()}
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        texts |= {f"{name} {action.dest}": action.help for action in command._actions}
    assert len(texts) > 100
    assert [name for name, text in texts.items() if not text] == []


def test_the_pages_that_come_from_the_code_are_current():
    for name, text in generate.pages().items():
        assert (ROOT / "docs" / name).read_text() == text, "run `make docs`"
