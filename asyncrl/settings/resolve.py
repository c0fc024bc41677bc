"""From the values that a user gave, those of a checkpoint and an env's spaces, to the settings of a run.

Every function here is pure: none starts a process, reads a file or draws a random number.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from asyncrl.core.checks import unknown
from asyncrl.core.spaces import LEAST_SIDE, Space, guess_channels, image_of
from asyncrl.settings.fields import Field, Settings, checked, fields_in
from asyncrl.settings.presets import LIBRARIES, PRESETS, is_small, preset_for, preset_values
from asyncrl.settings.schedules import with_schedules
from asyncrl.settings.schema import FIXED_BY_WEIGHTS, REMOVED, SHARED, AtariConfig, OptimizerConfig, ReplayConfig

EPS = {"adam": 1e-6, "soap": 3e-5}  # These are added outside the square root, unlike RMSProp's.
MOST_WAITING_WORKERS = 256  # Each takes three of the 1,024 descriptors that a process may usually have.
TEAM_KEYS = ("teams", "players", "pool", "pool_share")
# These shape the run, whatever an algorithm reads in them.
RESERVED = ("learners", "wandb", "stored_format", "env_digest", *TEAM_KEYS)


class Configurable(Protocol):
    """Resolving needs this much of an algorithm's class, besides its `Config` and its `presets`."""

    hogwild: ClassVar[bool]
    recurrent: ClassVar[bool]
    fixed_by_weights: ClassVar[tuple[str, ...]]

    @classmethod
    def _preset_exceptions(cls, chosen: Mapping[str, Any]) -> Settings: ...


class Facts(NamedTuple):
    """The settings depend on these facts about the envs and the machine."""

    spaces: tuple[Space, Space] | None = None  # These are None until an env has been built.
    atari: bool = False
    tasks: int = 1
    own_model: bool = False
    cores: int = 1
    ranks: int = 1
    gpu: bool = False
    random_seed: int = 0
    teams: bool = False  # The slots are routed to several policies, fixed players or snapshots.
    waits: bool = False  # A step's wall time is well above its CPU time.
    atari_id: bool = False  # The run builds the game itself, with Atari's preprocessing.
    uneven: bool = False  # Stepping together, the envs would hold each other up.


class Resolved(NamedTuple):
    values: Settings
    preset_reason: str
    warnings: list[str]
    chosen: frozenset[str]  # The user, a preset or the resumed run has given these.


def own_fields(algorithm: type) -> Mapping[str, Field]:
    return fields_in(algorithm.Config)  # type: ignore[attr-defined]


def fields_for(algorithm: type) -> dict[str, Field]:
    """An algorithm's own key of a shared name is that same setting, with a default of its own."""
    own = own_fields(algorithm)
    for name in (name for name in own if name in SHARED):
        if name in RESERVED or not _fits(name, own[name].default):
            raise ValueError(
                f"{algorithm.__name__}.Config has a key {name}, which is the name of a setting of every run: "
                f"{SHARED[name].help} Rename yours, or give that setting a value in the class's presets."
            )
    return {**SHARED, **own}


def _fits(name: str, value: object) -> bool:
    try:
        checked(name, value, SHARED[name])
    except ValueError:
        return False
    return True


def is_stored(values: Collection[str]) -> bool:
    """Tell whether these are a run's settings in full, as `Result.settings` and settings.toml hold them."""
    return "stored_format" in values


def refuse_constants(values: Collection[str], fields: Mapping[str, Field]) -> None:
    for name in () if is_stored(values) else values:
        if name in fields and fields[name].constant:
            raise ValueError(
                f"{name} is a constant of the preset, and no longer a setting. To change it, give it in the presets "
                f'of a subclass of the algorithm: presets = {{"all": {{"{name}": VALUE}}}}.'
            )


def cleaned(values: Mapping[str, object], fields: Mapping[str, Field]) -> Settings:
    """Return the values in their fields' types, or raise a ValueError that names the first bad one."""
    for name in values:
        if name in REMOVED and name not in fields:
            raise ValueError(f"the setting {name} has been removed. {REMOVED[name]}")
        if name not in fields:
            raise ValueError(unknown("setting", name, (key for key, field in fields.items() if not field.constant)))
    clean = {name: checked(name, value, fields[name]) for name, value in with_schedules(values, fields).items()}
    kind, colon, index = clean.get("device", "auto").partition(":")
    if not (index.isdecimal() and kind == "cuda" if colon else kind in ("auto", "cpu", "cuda")):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {clean['device']!r}")
    kind, _, name = clean.get("mask", "").partition(":")
    if clean.get("mask", "") not in ("", "none") and not (kind in ("obs", "info", "method") and name):
        raise ValueError(f"mask must be obs:KEY, info:KEY, method:NAME or none; got {clean['mask']!r}")
    return clean


def resolve(
    algorithm: type[Configurable],
    given: Settings,
    facts: Facts,
    *,
    resumed: Settings | None = None,
    initial: Settings | None = None,
    other_fields: Mapping[str, Field] = {},
) -> Resolved:
    """Lay the `given` values, which are clean, over a checkpoint's, those over the preset, and that over the defaults.

    `resumed` holds the settings of a run that carries on, and `initial` those of one whose weights start a new run.
    Without `facts.spaces` the result is a draft, which is enough to build an env and so to learn the spaces.
    `other_fields` are the keys of other algorithms, which a preset may hold to no effect.
    """
    fields = fields_for(algorithm)
    values = {name: field.default for name, field in fields.items()}
    _check_presets(algorithm, {**other_fields, **fields})
    if given.get("lr_schedule"):  # It replaces the decay of a preset, or of the resumed run.
        given = {"lr_decay": False} | given
    given = _with_checkpoint(algorithm, given, resumed, initial, facts)
    everywhere = cleaned(preset_values(algorithm, "all"), {**other_fields, **fields})
    preset, reason = _choose_preset(algorithm, everywhere | given, facts)
    kind = "atari" if facts.atari else _choose_preset(algorithm, given | {"preset": "auto"}, facts)[0]
    if preset not in LIBRARIES and (everywhere | given).get("batched"):
        kind, reason = "batched", f"{reason}, from a batched env"
    if preset == "continuous" and facts.spaces and is_small(facts.spaces):
        kind = "small"
    if preset not in LIBRARIES and facts.teams and (everywhere | given).get("pool"):
        kind, reason = "pool", f"{reason}, against a pool"
    from_preset = cleaned(preset_values(algorithm, preset, kind), {**other_fields, **fields})
    from_preset |= algorithm._preset_exceptions(from_preset | given)
    chosen = from_preset | given
    values |= chosen | {"preset": preset}

    leaves = facts.spaces[0].units if facts.spaces else ()
    only_images = all(image_of(leaf, values["channels"]) for leaf in leaves)
    if "hidden" not in chosen and not values["critic_keys"] and (facts.own_model or facts.atari or only_images):
        values["hidden"] = ()  # The encoder already ends in a hidden layer.
    if "frame_stack" not in chosen and facts.atari_id:
        values["frame_stack"] = 4
    if "seed" not in chosen:
        values["seed"] = facts.random_seed
    if "num_envs" not in given:
        values["num_envs"] = math.ceil(values["num_envs"] / facts.tasks) * facts.tasks
    if values["pace"] == "auto" or values["workers"] == 0:
        chosen.pop("pace", None)
        values["pace"] = _default_pace(algorithm, chosen, facts)
    is_hogwild = in_hogwild_mode(algorithm, values, facts.teams)
    if "workers" not in chosen:
        values["workers"] = facts.cores if is_hogwild else _default_workers(values, facts)
    if "lr" not in given and is_hogwild and preset != "paper" and values["workers"] > 2:
        values["lr"] *= math.sqrt(2 / values["workers"])  # A gradient is `workers` updates old when it is applied.
    if "eps" not in given and ("eps" not in from_preset or preset == "paper"):
        values["eps"] = EPS.get(values["optimizer"], values["eps"])
    _refuse_conflicts(algorithm, values, facts)
    if algorithm.hogwild and not is_hogwild:  # Its updates assume a CPU, and weights hardly older than their rollout.
        values |= {"on_policy": values["on_policy"] or values["pace"] == "together", "device": "cpu"}
    warnings = _guesses(values, facts)
    return Resolved(values, "the run's own" if resumed else reason, warnings, frozenset(chosen))


def _check_presets(algorithm: type, fields: Mapping[str, Field]) -> None:
    """Every preset is checked, so that a mistake in one does not wait for the env that it is meant for."""
    for each in algorithm.__mro__:
        for name, values in vars(each).get("presets", {}).items():
            base, _, kind = name.partition("/")
            kinds = PRESETS if base in LIBRARIES else ("batched", "pool", "small")
            if name != "all" and not ((base in PRESETS or base in LIBRARIES) and kind in ("", *kinds)):
                raise ValueError(f"{each.__name__} has an {unknown('preset', name, ['all', *PRESETS])}")
            for key in cleaned(values, fields):
                if key in ("algo", "env", "model") or (key in ("preset", *TEAM_KEYS) and name != "all"):
                    raise ValueError(f"a preset cannot give {key}, which is needed before {name!r} is read")


def _with_checkpoint(
    algorithm: type[Configurable], given: Settings, resumed: Settings | None, initial: Settings | None, facts: Facts
) -> Settings:
    """A key that the user's `Config` has gained since the checkpoint takes its default, and not a preset's value."""
    network = [*FIXED_BY_WEIGHTS, *algorithm.fixed_by_weights]
    if resumed:
        given = _unchanged(given, resumed, [*network, "optimizer", "soap_outputs"])
        if "workers" in given:
            given.setdefault("learners", 1)
        return {name: resumed.get(name, field.default) for name, field in fields_for(algorithm).items()} | given
    if initial:
        if not (initial["mask"] or given.get("mask", "").startswith("obs:")):  # No other mask bears on the weights.
            network.remove("mask")
        if not (initial["adapt_env"] or facts.atari_id):  # That run stacked no frames.
            initial = initial | {"frame_stack": 1}
        # Only the same algorithm, or a relative with some of its own settings, has saved the networks that they shape.
        is_same = given.get("algo", initial["algo"]) == initial["algo"]
        fields = fields_for(algorithm) if is_same or own_fields(algorithm).keys() & initial.keys() else SHARED
        given = {"max_items": initial["max_items"]} | given  # It may be raised, since no weight depends on it.
        return _unchanged(given, {name: field.default for name, field in fields.items()} | initial, network)
    return given


def _unchanged(given: Settings, saved: Settings, names: Collection[str]) -> Settings:
    kept = {name: saved[name] for name in names if name in saved}
    for name, before in kept.items():
        if given.get(name, before) != before and not (name == "channels" and given[name] == "auto"):
            raise ValueError(f"{name} is {before!r} in the checkpoint, and cannot be {given[name]!r}")
    return given | kept


def _choose_preset(algorithm: type[Configurable], chosen: Settings, facts: Facts) -> tuple[str, str]:
    name = chosen.get("preset")
    if name in LIBRARIES and not any(name in vars(each).get("presets", {}) for each in algorithm.__mro__):
        raise ValueError(f"preset={name} gives that library's PPO, and {algorithm.__name__} has no such preset")
    if chosen.get("preset", "auto") != "auto":
        return chosen["preset"], "as asked"
    if facts.atari:
        device = chosen.get("device", "auto")
        if not algorithm.hogwild and (device.startswith("cuda") or (device == "auto" and facts.gpu)):
            return "atari-large", "an Atari game, and a GPU"
        return "atari", "an Atari game, on CPUs"
    return preset_for(facts.spaces, chosen.get("channels", "auto")) if facts.spaces else ("auto", "")


def in_hogwild_mode(algorithm: type[Configurable], values: Settings, has_teams: bool) -> bool:
    """With teams, or with envs that go at their own pace, a Hogwild algorithm is placed as any other is."""
    return algorithm.hogwild and not has_teams and values["pace"] != "own"


def _default_pace(algorithm: type[Configurable], chosen: Settings, facts: Facts) -> str:
    """A Hogwild worker steps its envs in turn, so there it is enough that they wait."""
    if chosen.get("workers") == 0 or chosen.get("learners", 1) > 1 or (algorithm.hogwild and "workers" in chosen):
        return "together"
    return "own" if facts.uneven or (facts.waits and algorithm.hogwild) else "together"


def _default_workers(values: Settings, facts: Facts) -> int:
    num_envs = values["num_envs"]
    if facts.waits or values["pace"] == "own":
        return min(num_envs, MOST_WAITING_WORKERS)
    # A trainer is busy enough to need a core of its own, unless the envs are as slow as an emulator.
    free_cores = facts.cores if facts.atari else max(facts.cores - 1, 1)
    return min(free_cores, num_envs)


def _refuse_conflicts(algorithm: type[Configurable], values: Settings, facts: Facts) -> None:
    name = values["algo"]
    if algorithm.hogwild and values["device"].startswith("cuda"):
        raise ValueError(f"{name} runs in Hogwild mode, on CPUs only; for a GPU use a trainer, such as ppo")
    if algorithm.hogwild and facts.ranks > 1:
        raise ValueError(f"{name} shares memory and so runs as one rank; for several use a trainer, such as ppo")
    if values["lstm"] and not algorithm.recurrent:
        raise ValueError(f"lstm needs an algorithm that learns from rollouts or sequences, as ppo does; got {name}")
    learners = max(values["workers"], 1) if in_hogwild_mode(algorithm, values, facts.teams) else facts.ranks
    if values["num_envs"] * learners < facts.tasks:
        raise ValueError(f"num_envs is {values['num_envs']}, which is too few for {facts.tasks} tasks")


def _guesses(values: Settings, facts: Facts) -> list[str]:
    if not facts.spaces or facts.own_model or values["channels"] != "auto":
        return []
    volumes = [leaf for leaf in facts.spaces[0].units if leaf.kind == "Box" and len(leaf.shape) == 3]
    return [
        f"the shape {leaf.shape} does not tell where obs{leaf.label} has its channels, so the shorter end axis is "
        "taken for them. Set channels to first or last."
        for leaf in volumes
        if leaf.shape[1] >= LEAST_SIDE and not guess_channels(leaf.shape)
    ]


def unused_settings(algorithm: type[Configurable], values: Settings, parts: Collection[str]) -> dict[str, str]:
    """Return each setting that has no effect on a run, with the reason. `parts` names what the run is made of."""
    name = values["algo"]
    needs: dict[str, tuple[Collection[str], str]] = {
        "atari": (fields_in(AtariConfig), "the env is no Atari game"),
        "game": (TEAM_KEYS, "the env is no PettingZoo game"),
        "trainer": (("learners", "threads", "on_policy"), f"{name} runs in Hogwild mode"),
        "no learners": (("workers", "threads"), "each of the learners steps its own envs, on one CPU core"),
        "gpu": (("bf16", "graphs"), "the run is on the CPU"),
        "replay": (fields_in(ReplayConfig), f"{name} has no replay memory"),
        "optimizer": (fields_in(OptimizerConfig), f"{name} takes no optimizer from its context"),
        "image": (("channels",), "the observation has no image"),
        "mlp": (("hidden", "activation"), "the policy is a network of the algorithm's own"),
        "critic": (("critic_hidden",), f"{name} has no critic of the built-in layers"),
        "cnn": (("convs", "image_features"), "no image goes through the built-in network"),
        "gaussian": (("action_std",), "the policy is no Gaussian with a learnt standard deviation"),
    }
    unused = {key: f"{name} does not use it" for key in values if key not in SHARED}
    unused |= {key: reason for part, (keys, reason) in needs.items() if part not in parts for key in keys}
    if not values["pool"]:
        unused.setdefault("pool_share", "pool is 0")
    return {key: reason for key, reason in unused.items() if key not in own_fields(algorithm)}
