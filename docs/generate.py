"""Writes the pages that come from the code: settings.md, presets.md and api.md. A test keeps them current."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import asyncrl
import asyncrl.algos
import asyncrl.torch
from asyncrl.algos import BUILT_IN
from asyncrl.algos.foreign import NAMES
from asyncrl.core.shared.ring import Writer
from asyncrl.sampler.vector import VectorEnv
from asyncrl.settings.fields import Field, fields_in
from asyncrl.settings.presets import LIBRARIES, MOST_SMALL, PRESETS, preset_values
from asyncrl.settings.resolve import fields_for
from asyncrl.settings.schema import GROUPS
from asyncrl.train.user_code import BUILT_IN_FIELDS

NOTE = "<!-- `make docs` writes this page from the code. -->"
MARKS = (
    "stored_format",
    "env_digest",
    "default_target",
    "wrapper_kwargs",
)  # A run stores these constants, and no preset gives them.
TITLES = "The run", "Trainer mode", "The envs", "Atari", "The network", "Rewards", "The optimizer", "Replay"
SETTINGS = """# Settings

Give a setting as `--set KEY=VALUE`, in a TOML file for `--config`, or in `settings=`. A flag overrides `--set`, which
overrides the file, which overrides the [preset](presets.md). The value in the tables below applies only where the
preset has none. A list is written as `64,64` or `[a, b]`. In an `info` key, a dot reaches into a nested dict.

`asyncrl settings ENV --algo A` lists the values that a run would get. `lr`, `entropy_weight` and `clip` also take
[a schedule](runs.md#schedules).

Keys are stable; a preset's values may change between releases. A run's `settings.toml` lists every value that applied.
A key that does nothing for the chosen algorithm or env gets a warning.
"""
KINDS_INTRO = (
    "A name with a slash applies to that kind of env, or to a run with a pool. A small env has at most "
    f"{MOST_SMALL} numbers in an observation and an action together."
)
PRESETS_INTRO = """# Presets

With `preset=auto` the env's spaces choose, never its name, and the choice is printed at the start.

| preset | chosen for |
|---|---|
| `vector` | no image, and discrete actions |
| `continuous` | no image, and some Box action |
| `grid` | an image with a side under 16, such as a board |
| `image` | any other image |
| `atari` | an Atari id, on CPUs: 40×40 frames and a small network |
| `atari-large` | an Atari id in trainer mode, with a GPU: 84×84 and the Nature network. It has not been tuned on one. |
| `paper` | only when asked: Mnih et al. 2016 |
| `cleanrl`, `sb3` | only when asked: [that library's PPO](migrating.md#how-this-ppo-differs) |

In trainer mode the cores decide only [the layout](scaling.md), which does not change the updates. In Hogwild mode
each worker has `num_envs` envs, and above 2 workers `lr` is multiplied by `sqrt(2 / workers)`. `hidden` is empty,
unless a table says otherwise, where the whole observation goes through convolutions or your own model.
Unless a table gives it, `eps` is 1e-6 for Adam and 3e-5 for SOAP.

Each table has the values that differ from those [without a preset](settings.md).
"""
CONSTANTS = """## Constants

These are no `--set` keys. A checkpoint stores them, and a subclass changes one in its presets, as in
`presets = {"all": {"obs_limit": 5.0}}`.
"""
# The methods that are public, for the classes that have others as well.
METHODS = {
    "Algorithm": "act learn departures",
    "Policy": "act value probabilities q_values forward predict features outputs values named",
    "Context": "policy encoder mlp optimizer target replay every average",
    "Optimizer": "step",
    "Replay": "batches sequences add update_priorities",
    "Target": "update",
    "PPO": "policy_loss",
    "SAC": "target_values critic_loss policy_loss temperature_loss",
}
MADE_BY_THE_LIBRARY = (
    "Policy Result Rollout Run Batch Context Optimizer Replay Slots Target Transitions VectorEnv Writer"
)


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(f"({shown(item)})" if isinstance(item, tuple) else shown(item) for item in value)
    if isinstance(value, bool | str) or not (value or value == 0):
        return str(value).lower() if value or value is False else ""
    return f"{value:,}" if isinstance(value, int) else f"{value:g}"


def table(rows: list[list[str]]) -> str:
    return "\n".join(
        [
            "| " + " | ".join(rows[0]) + " |",
            "|---" * len(rows[0]) + "|",
            *(f"| {' | '.join(row)} |" for row in rows[1:]),
        ]
    )


def keys_in(config: type) -> list[tuple[str, Field]]:
    return [(key, field) for key, field in fields_in(config).items() if not field.constant]


def settings_page() -> Iterator[str]:
    yield SETTINGS.strip()
    for title, config in zip(TITLES, GROUPS, strict=True):
        rows = [[f"`{key}`", shown(field.default), field.help] for key, field in keys_in(config)]
        rows = [[key, "" if key in ("`seed`", "`workers`") else default, text] for key, default, text in rows]
        yield f"## {title}\n\n" + table([["key", "without a preset", "meaning"], *rows])
    users: dict[tuple[str, Field], list[str]] = {}
    for name, algorithm in BUILT_IN.items():
        for pair in keys_in(algorithm.Config):
            users.setdefault(pair, []).append(name)
    rows = [[f"`{key}`", ", ".join(names), shown(field.default), field.help] for (key, field), names in users.items()]
    yield "## Each algorithm's own\n\n" + table([["key", "of", "without a preset", "meaning"], *rows])
    rows = [[*(", ".join(f"`{name}`" for name in cell.split()) for cell in row[:3]), row[3]] for row in NAMES]
    yield "## Names in other libraries\n\n" + table([["CleanRL", "Stable-Baselines3", "here", "conversion"], *rows])


def presets_table(algorithm: type, kinds: list[str]) -> str:
    columns = [preset_values(algorithm, *kind.split("/")) for kind in kinds]
    cells = {
        key: [shown(x[key]) if x.get(key, field.default) != field.default else "" for x in columns]
        for key, field in fields_for(algorithm).items()
    }
    return table([["key", *kinds], *([f"`{key}`", *row] for key, row in cells.items() if any(row))])


def presets_page() -> Iterator[str]:
    yield PRESETS_INTRO.strip()
    for name, algorithm in BUILT_IN.items():
        fields = fields_for(algorithm)
        kinds = [kind for kind in PRESETS if not (kind == "atari-large" and algorithm.hogwild)]
        if "epsilon" in fields or "temperature" in fields:  # only some actions suit them
            unsuited = ["continuous"] if "epsilon" in fields else ["vector", "atari", "atari-large", "paper"]
            kinds = [kind for kind in kinds if kind not in unsuited]
        yield f"## {name}\n\n" + presets_table(algorithm, kinds)
        if others := [kind for kind in algorithm.presets if kind.startswith(LIBRARIES) or "/" in kind]:
            yield f"{KINDS_INTRO}\n\n{presets_table(algorithm, others)}"
    constants = {
        key: field
        for key, field in BUILT_IN_FIELDS.items()
        if field.constant and key not in MARKS and not key.endswith("_schedule")
    }
    rows = [[f"`{key}`", shown(field.default), field.help] for key, field in constants.items()]
    yield CONSTANTS.strip() + "\n\n" + table([["constant", "without a preset", "meaning"], *rows])


def signature(function: Any) -> inspect.Signature:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def public() -> Iterator[tuple[str, Any, list[tuple[str, Any]]]]:
    """Each public name, its object, and its public methods."""
    modules = asyncrl, asyncrl.algos, asyncrl.torch
    names = [(f"{module.__name__}.{name}", getattr(module, name)) for module in modules for name in module.__all__]
    for name, thing in [*names, ("make_vec()", VectorEnv), ("ring.writer()", Writer)]:
        members = inspect.getmembers(thing) if inspect.isclass(thing) else []
        ours = [
            (key, value)
            for key, value in members
            if str(getattr(getattr(value, "fget", value), "__module__", "")).startswith("asyncrl")
            and (inspect.isfunction(value) or isinstance(value, property))
            and key[0] != "_"
            and key not in ("close_extras", "np_random", "np_random_seed")
        ]
        if thing.__name__ in METHODS or thing in BUILT_IN.values():
            ours = [(key, getattr(thing, key)) for key in METHODS.get(thing.__name__, "").split()]
        yield name, thing, ours


def is_called(thing: Any) -> bool:
    """Whether users pass it arguments themselves."""
    made = thing.__name__ in MADE_BY_THE_LIBRARY.split() or thing in BUILT_IN.values()
    return not (made or thing is asyncrl.WorkerError)


def text_of(thing: Any) -> str:
    text = inspect.getdoc(thing) or ""
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return text.replace("Args:\n", "Arguments:\n\n").replace("Attributes:\n", "Attributes:\n\n")


def api_page() -> Iterator[str]:
    yield "# API reference\n\nThese names are public, and keep working in later releases. Anything else may change."
    for name, thing, methods in public():
        yield f"## {name}"
        if is_called(thing):
            yield f"`{name}{signature(thing)}`"
        yield text_of(thing)
        for key, value in methods:
            call = "" if isinstance(value, property) else signature(value)
            yield f"**`.{key}{call}`** {text_of(value)}".strip()


def pages() -> dict[str, str]:
    made = {"settings.md": settings_page(), "presets.md": presets_page(), "api.md": api_page()}
    return {name: "\n\n".join([*filter(None, parts), NOTE]) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
