"""Wrappers as the user gives them, with their arguments. A run keeps the names and the arguments apart."""

import ast
import inspect
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from asyncrl.settings.fields import Settings
from asyncrl.train import user_code

CALL = re.compile(r"(.*?:\w+)\s*(\(.*\))\s*", re.DOTALL)


def _parts(wrapper: Any) -> tuple[Any, dict[str, Any] | None]:
    """Return a wrapper's name, and its arguments if it was given as a call or a `partial`."""
    if isinstance(wrapper, partial) and not wrapper.args:
        return _parts(wrapper.func)[0], dict(wrapper.keywords)
    if callable(wrapper):
        if not (name := user_code.name_of(wrapper)):
            raise ValueError(f"a resume could not find the wrapper {wrapper!r:.80}: apply it in the env's factory")
        return name, None
    if not (found := isinstance(wrapper, str) and CALL.fullmatch(wrapper)):
        return wrapper, None
    try:
        call: Any = ast.parse(f"wrapper{found[2]}", mode="eval").body
        args, kwargs = list(map(_value, call.args)), {each.arg: _value(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError(f"the arguments of {found[1]} must be plain values, as in (size=4, mode='fast')") from None
    names = list(inspect.signature(user_code.load(found[1])).parameters)[1:] if args else []
    if len(args) > len(names):
        raise ValueError(f"the wrapper {found[1]} takes {len(names)} arguments after the env, and got {len(args)}")
    return found[1], dict(zip(names, args, strict=False)) | kwargs


def _value(node: ast.expr) -> Any:
    is_flag = isinstance(node, ast.Name) and node.id in ("true", "false")  # `--set` spells them so.
    return ast.unparse(node) == "true" if is_flag else ast.literal_eval(node)


def with_wrapper_kwargs(given: Mapping[str, Any], stored: Mapping[str, Any]) -> Settings:
    """Return the settings with the wrappers' arguments apart from their names.

    A wrapper that is only named again, as another user's run may ask for, keeps the arguments that were `stored`.
    """
    wrappers = given.get("wrappers")
    if wrappers is None:
        return dict(given)
    if isinstance(wrappers, str):  # Commas divide the wrappers, but not within their arguments.
        wrappers = [each.strip(" '\"") for each in re.split(r",(?=\s*['\"]?[^,=()]+:\w)", wrappers.strip(" []"))]
    parts = [_parts(each) for each in (wrappers if isinstance(wrappers, list | tuple) else [wrappers]) if each != ""]
    earlier = given if "stored_format" in given else stored
    known = list(zip(earlier.get("wrappers", ()), earlier.get("wrapper_kwargs", ()), strict=False))
    all_kwargs = []
    for index, (name, kwargs) in enumerate(parts):
        is_same = index < len(known) and str(known[index][0]).rpartition(":")[2] == str(name).rpartition(":")[2]
        all_kwargs.append(kwargs if kwargs is not None else known[index][1] if is_same else {})
    return {**given, "wrappers": [name for name, _ in parts], "wrapper_kwargs": all_kwargs if any(all_kwargs) else []}


def loaded_wrappers(names: tuple[str, ...], all_kwargs: list[Mapping[str, Any]]) -> list[Any]:
    """Return functions from an env to an env. Arguments that a wrapper does not take fail before any worker starts."""
    wrappers = []
    for index, name in enumerate(names):
        wrapper, kwargs = user_code.load(name), all_kwargs[index] if index < len(all_kwargs) else {}
        try:
            inspect.signature(wrapper).bind(None, **kwargs)
        except TypeError as error:
            raise ValueError(f"the wrapper {name} cannot be called: {error}. Write it as {name}(key=value).") from None
        except ValueError:  # A compiled one has no signature to read.
            pass
        wrappers.append(partial(wrapper, **kwargs))
    return wrappers
