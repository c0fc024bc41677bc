"""Older checkpoints, settings and replay memories, as the present format holds them."""

import io
import json
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.runs.plain import encode, space_from_plain
from asyncrl.settings.fields import Settings
from asyncrl.settings.schema import FORMAT

PREFIXES = {"encoder": "encoder.model", "inputs": "encoder.inputs", "eyes": "encoder.cnns", "memory": "lstm"}
HEADS = {"dqn": "q", "nstep-q": "q", "one-step-q": "q", "sarsa": "q"}
DROPPED = "target_device", "zero_values", "horizon", "noise_limit", "pessimism_gap", "actor_lr_share", "steer_kl"
OLD_MOMENTS = "old_format"  # This key marks an optimizer's state that `with_present_axes` may replace.

# What a run had in effect for each key that its checkpoint may lack, because the key was unused or is newer. These
# values never change. Each line applies to the runs whose settings have its first item, which is "algo" for all runs.
# A new key needs one more line, with the value that leaves an older run as it was.
ABSENT: list[tuple[str, Settings]] = [
    ("algo", {"model": "", "target_return": None, "time_limit": None, "native": True, "wandb": False}),
    ("algo", {"log_steps": 0, "checkpoint_steps": 0, "wrappers": (), "batched": False}),
    ("algo", {"workers": 1, "learners": 1, "threads": 1, "bf16": False, "graphs": "auto", "on_policy": False}),
    ("algo", {"teams": (), "players": {}, "pool": 0, "pool_share": 0.25, "env_digest": ""}),
    ("algo", {"pace": "together"}),
    ("algo", {"frame_size": 84, "frame_stack": 4, "life_loss": False, "fire_on_reset": False}),
    ("algo", {"fixed_skip": 4, "adapt_env": False}),
    ("algo", {"hidden": (64, 64), "activation": "tanh", "layer_norm": False, "action_std": 1.0}),
    ("algo", {"convs": ((16, 6, 3), (32, 4, 2)), "image_features": 128, "channels": "auto"}),
    ("algo", {"obs_limit": 10.0, "scale_one_hot": False, "pixel_floor": 0.1}),
    ("algo", {"optimizer": "rmsprop", "lr": 1e-3, "lr_decay": False, "eps": 1e-10, "max_norm": 0.5}),
    ("algo", {"bias_correction": True, "soap_outputs": 512, "weight_decay": 0.0}),
    ("algo", {"replay_size": 100_000, "replay_start": 1_000, "replay_ratio": 8.0, "batch_size": 128, "n_step": 3}),
    ("algo", {"priority_alpha": 0.0, "priority_beta": 0.4, "save_replay": False}),
    ("algo", {"strict_images": False, "all_images": False}),
    ("algo", {"typed_inputs": False, "burn_in": 0.0, "max_items": 0, "ignore_keys": (), "critic_keys": ()}),
    ("algo", {"demonstration_share": 0.0, "critic_hidden": "same", "lr_schedule": (), "wrapper_kwargs": []}),
    ("algo", {"eval_env": "", "eval_env_kwargs": {}, "default_target": False}),
    ("value_weight", {"entropy_weight_schedule": ()}),
    ("clip", {"clip_schedule": (), "critic_first": 0}),
    ("target_entropy", {"search_changes": 0, "anchor_steps": 0, "shared_encoder": False, "shift": 0.0}),
    ("clip", {"action_floor": 0.0, "target_kl": None, "clip_value": 0.0, "conventions": "asyncrl"}),
    ("dueling", {"advantage_learning": 0.0, "sequence": 16}),
    ("target_entropy", {"pessimism": 1.0, "trust_until_termination": False, "policy_delay": 1}),
    ("target_entropy", {"action_scale": 1.0, "value_bins": 0, "sequence": 16}),
]


def _completed(settings: Settings) -> Settings:
    """Add the value that the run had for each key that its settings lack."""
    absent = {key: value for mark, values in ABSENT if mark in settings for key, value in values.items()}
    return settings | {key: value for key, value in absent.items() if key not in settings}


def with_present_keys(settings: Settings) -> Settings:
    """Say in today's keys what a run's settings of format 1 or 2 say. Those of the present format stay as they are."""
    if "stored_format" in settings:
        return settings
    settings = {key: value for key, value in settings.items() if key not in DROPPED}
    if halving := settings.pop("lr_halving_steps", 0):
        settings["lr_decay"] = (True, halving) if settings.get("lr_decay") else halving
    if (
        settings.get("algo") == "sac" or {"target_entropy", "pessimism"} <= settings.keys()
    ):  # It was for each dimension.
        settings |= {"auto_entropy": settings["target_entropy"], "target_entropy": "auto"}
    if "on_policy" not in settings and settings.get("learners", 1) != 1:
        settings["on_policy"] = True  # Learners had no lag.
    elif "on_policy" not in settings and "teams" in settings:  # Only a Hogwild algorithm stored neither key.
        settings |= {"on_policy": True, "device": "cpu"}
    return settings | {"stored_format": FORMAT}


def from_config(settings: Settings) -> Settings:
    """Upgrade the contents of a TOML file if a run wrote it, and leave one that was written by hand as it is."""
    always_written = {"algo", "preset", "pin", "max_restarts", "stall_limit", "log_seconds", "checkpoint_seconds"}
    is_old = always_written <= settings.keys() and "stored_format" not in settings
    return _completed(with_present_keys(settings)) if is_old else settings


def upgraded(saved: dict[str, Any]) -> Any:
    """Return a checkpoint of any format up to the present one in the present format."""
    if saved["format"] == FORMAT:
        return saved
    return _from_format_2(_from_format_1(saved) if saved["format"] == 1 else saved)


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    settings, agent = _completed(with_present_keys(saved["settings"])), saved["agent"]
    agent["optimizer"][OLD_MOMENTS] = torch.zeros(())
    for part, prefix in (
        ("policy", "packed/policy."),
        ("tallies", "packed/"),
    ):  # Extra state was a bare tensor at first.
        for name in [name for name in agent[part] if name.endswith("_extra_state") and not name.startswith("packed/")]:
            torch.save(agent[part].pop(name), file := io.BytesIO())
            agent["tallies"][prefix + name] = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    for team in saved.get("teams", {}).values():  # A team holds the values in which it differs from the run.
        own = _completed(with_present_keys(saved["settings"] | team["settings"]))
        team["settings"] = {key: value for key, value in own.items() if key not in settings or value != settings[key]}
    return {key: value for key, value in saved.items() if key != "folder"} | {"settings": settings}


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's flat moments keep their order, since weights still lie in memory as [inputs, outputs]."""
    settings = {**saved["settings"], "channels": "shorter", "env_kwargs": encode(saved["settings"]["env_kwargs"])}
    weights, tallies = saved["agent"]["policy"], saved["agent"]["tallies"]
    rest = {"steps": tallies["steps"]}
    if "target" in tallies:
        target = _policy(_unflattened(tallies["target"], weights, tallies), saved)
        rest |= {f"target.module.{name}": tensor for name, tensor in target.items()}
    moments = {f"0/{name.removesuffix('/weights')}": x for name, x in saved["agent"]["optimizer"].items()}
    dueling = settings["algo"] == "dqn" and settings["dueling"]
    return {
        **{key: saved[key] for key in ("spaces", "own_model", "monitor", "restarts", "best")},
        "settings": settings,
        "head": "dueling" if dueling else HEADS.get(settings["algo"], "actor-critic"),
        "launch": "",
        "agent": {"policy": _policy(weights, saved), "optimizer": moments, "tallies": rest},
    }


def _unflattened(flat: Tensor, weights: dict[str, Tensor], tallies: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict from the trainable weights in a row. Which of a user's weights were frozen is not recorded, so if
    some were, the user's model keeps the values that it has in `weights`."""
    names = [
        name
        for name in weights
        if not re.match(r"inputs\.|reward_scale", name) and name.replace("encoder", "buffer", 1) not in tallies
    ]
    if sum(weights[name].numel() for name in names) != len(flat):
        names = [name for name in names if not name.startswith("encoder.")]
    sizes = [weights[name].numel() for name in names]
    parts = flat[len(flat) - sum(sizes) :].split(sizes)
    return weights | {name: part.view(weights[name].shape) for name, part in zip(names, parts, strict=True)}


def _policy(weights: dict[str, Tensor], saved: dict[str, Any]) -> dict[str, Tensor]:
    tallies, state = saved["agent"]["tallies"], {}
    for name, tensor in weights.items():
        first, dot, rest = name.partition(".")
        renamed = PREFIXES.get(first, first) + dot + rest
        if first in ("eyes", "actor", "critic") and (found := re.fullmatch(r"(.*)\.(weight|bias)(\d+)", name)):
            stack, kind, depth = found.groups()
            if kind == "weight" and first == "eyes" and f"{stack}.weight{int(depth) + 1}" in weights:
                width, kernel, _ = saved["settings"]["convs"][int(depth)]
                tensor = tensor.view(kernel, kernel, -1, width).permute(3, 2, 0, 1)
            elif kind == "weight":
                tensor = tensor.T
            state[f"{renamed.rpartition('.')[0]}.layer{depth}.{kind}"] = tensor
        elif first == "inputs" and name.endswith(".mean"):
            sums = tallies.get(f"obs/{rest.partition('.')[0]}", torch.zeros(1 + 2 * len(tensor)))
            mean, square = (sums[1:] / sums[0].clamp(min=1)).chunk(2)
            values = {"shift": tensor, "count": sums[0], "mean": mean, "var": (square - mean**2).clamp(min=0) + 1e-8}
            state |= {renamed.removesuffix("mean") + key: value for key, value in values.items()}
        elif name == "reward_scale":
            count, square = tallies["returns"]
            values = {"scale": tensor, "count": count, "mean": torch.zeros(1), "var": square[None] / count.clamp(min=1)}
            state |= {f"reward_normalizer.{key}": value for key, value in values.items()}
        else:
            state[renamed] = tensor
    actions = space_from_plain(saved["spaces"][1]).leaves[0]
    if actions.kind == "Box":  # a bound of a million or more counted as none
        bounds = np.stack(actions.bounds()).astype(float)
        low, high = torch.tensor(np.where((np.abs(bounds) < 1e6).all(0), bounds, [[-1], [1]]))
        state |= {"decoder.0.centre": (high + low) / 2, "decoder.0.reach": (high - low) / 2}
    return state


def upgraded_replay(saved: Any, before: Settings, now: Settings, stack: int, tasks: dict[str, str]) -> dict[str, Any]:
    """Return one memory of a replay file in the present format.

    The first format names no task. The next spells it out, paths included, where the present one has a digest. `tasks`
    maps the text for the checkpoint's settings, `before`, to the digest that takes its place.
    """
    if "task" not in saved:
        if before["clip_rewards"] and not now["clip_rewards"]:
            raise ValueError("its rewards are clipped")
        saved = _from_first_replay(saved, stack) | {"task": next(iter(tasks))}
    return saved | {"task": tasks.get(saved["task"], saved["task"])}


def _from_first_replay(saved: dict[str, Tensor], stack: int) -> dict[str, Any]:
    """The first `replay.pt` has a ring of rows for each slot. A row holds a reward, a kind and an *address*.

    The kinds are 0 for an observation that no step follows, 1 for a step, and 2 for one that terminates. An address is
    `(position·slots + slot)·stack + age`, which places a frame in the stores and counts its episode's earlier frames.
    """
    arguments = json.loads(saved["memory/arguments"].numpy().tobytes())
    slots, stores = arguments["streams"], [saved[f"store/{n}"] for n in range(sum("store/" in key for key in saved))]
    row = np.dtype(
        {"names": ["reward", "kind", "address"], "formats": ["f4", "i4", "i8"], "offsets": [0, 4, 9], "itemsize": 24}
    )
    length = arguments["capacity"] // slots
    rings = saved["memory/rows"].contiguous().numpy().view(row)[..., 0]
    orders = [np.arange(max(end - length, 0), end) % length for end in saved["memory/streams"][:, 0].tolist()]
    rows = np.concatenate([ring[order] for ring, order in zip(rings, orders, strict=True)])
    priorities = torch.cat([ring[order] for ring, order in zip(saved["memory/priorities"], orders, strict=True)])

    steps = np.flatnonzero(rows["kind"])  # A ring's newest row is no step, so each has its next observation after it.
    steps = steps[np.argsort(rows["address"][steps])]
    ids = np.full(len(rows), -1)
    ids[steps] = np.arange(len(steps))
    places, ages = np.divmod(rows["address"][steps, None], stack)
    frames = np.hstack([places - np.minimum(ages, np.arange(stack)[::-1]) * slots, places + slots])
    used, frame_ids = np.unique(frames, return_inverse=True)
    stored = int(saved["length"]) * slots
    books = {
        "frames": frame_ids.reshape(frames.shape),
        "following": ids[steps + 1],
        "rewards": rows["reward"][steps],
        "endings": np.where(rows["kind"][steps] == 2, 1, np.where(ids[steps + 1] < 0, 2, 0)).astype(np.int8),
    }
    return {
        **{f"books/{name}": torch.from_numpy(x) for name, x in books.items()},
        **{f"frames/obs[{index}]": store[used % stored] for index, store in enumerate(stores[:-1])},
        "records/actions": stores[-1][places[:, 0] % stored],
        "counts": torch.tensor([0, len(steps), len(used)]),
        "priorities": priorities[steps].double() / 2**20,
        "priority_alpha": torch.tensor(arguments["alpha"], dtype=torch.float64),
    }


def with_present_axes(saved: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """SOAP once took an ensemble's layers for one matrix. An optimizer that was saved so starts its moments afresh."""
    if OLD_MOMENTS not in saved:
        return saved

    def axes(moments: dict[str, Tensor], index: str) -> dict[str, int]:
        return {name: len(x) for name, x in moments.items() if name.startswith(f"{index}/axes")}

    indices = [name.partition("/")[0] for name in saved if name.endswith("/square")]
    changed = tuple(f"{index}/" for index in indices if axes(saved, index) != axes(fresh, index))
    return saved | {name: x for name, x in fresh.items() if name.startswith(changed)}
