"""A policy as one file that runs without asyncrl: ONNX, or a torch.export program."""

import importlib.util
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Space
from asyncrl.nets.copies import plain_copy
from asyncrl.nets.normalizers import ObsNormalizer
from asyncrl.nets.policy import Policy, mask_leaf
from asyncrl.runs.checkpoint import write_atomically
from asyncrl.runs.folder import PathLike

Arrays: TypeAlias = dict[str, np.ndarray]
Runner: TypeAlias = Callable[[Arrays], Arrays]
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
CHECKED_ROWS = 200
CHECKED_STEPS = 3  # A memory is checked from the start of an episode, since not every state is one that it can have.
TIED_ROWS = 2  # Rounding may tip the choice between two actions that are all but equal, in this many of those rows.


def _names(root: str, space: Space) -> list[str]:
    """Name each leaf by its dotted path. A name that is taken gets `_` added, and torch allows no quote in one."""
    names: list[str] = []
    for leaf in space.leaves:
        name = re.sub(r"""['"\\\0-\x1f]""", "_", ".".join([root, *map(str, leaf.path)]))
        while name in names:
            name += "_"
        names.append(name)
    return names


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) for name, x in arrays.items()}


class Deployed(nn.Module):
    """Maps a dict of named batches to another, which has the policy's actions, and its best ones if it samples."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.samples = "sampled" in policy.distribution.way()
        self.best = "best_action" if self.samples else "action"

    def arguments(self, inputs: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        space = self.policy.encoder.view.actors
        return space.nest([inputs[name] for name in _names("obs", space)]), inputs.get("state"), inputs.get("mask")

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        policy, space = self.policy, self.policy.action_space
        outputs, state = policy.outputs_for(*self.arguments(inputs))
        results = {}
        for root, deterministic in {"action": None, self.best: True}.items():
            actions = policy.decoder(policy.distribution.play(outputs, deterministic))
            for name, leaf, x in zip(_names(root, space), space.leaves, actions, strict=True):
                results[name] = x.to(getattr(torch, leaf.dtype.name))
            if state is not None:
                results["next_state"] = state
        return results

    def expected(self, inputs: Arrays) -> Arrays:
        """Return those of the outputs that do not depend on chance, as `act` gives them."""
        space = self.policy.action_space
        actions, state = self.policy.act(*self.arguments(_tensors(inputs)), deterministic=True)
        results = dict(zip(_names(self.best, space), space.split(actions, "action"), strict=True))
        return results if state is None else results | {"next_state": state.numpy()}


def _random_inputs(policy: Policy, rows: int) -> Arrays:
    """A Box's values are spread as they were in training, so that the normaliser does not clip them all alike."""
    rng, space = np.random.default_rng(rows), policy.encoder.view.actors
    inputs, names = {}, _names("obs", space)
    for name, leaf, index in zip(names, space.leaves, policy.encoder.view.indices, strict=True):
        part = policy.encoder.inputs[index]
        low, high = leaf.bounds()
        if leaf.kind == "Box" and isinstance(part, ObsNormalizer):
            noise = rng.normal(size=(rows, leaf.size // max(part.size, 1), part.size))  # A Sequence has many items.
            values = (part.shift.numpy() + noise / part.scale.numpy()).reshape(rows, leaf.size).clip(low, high)
        else:
            values = rng.integers(low, high, (rows, leaf.size), endpoint=True)
        inputs[name] = values.astype(leaf.dtype).reshape(rows, *leaf.shape)
    if policy.state_size:
        inputs["state"] = np.zeros((rows, policy.state_size), np.float32)
    if policy.mask_source:
        counts = [count for leaf in policy.action_space.leaves for count in leaf.counts()]
        draws = [rng.random((rows, count)) for count in counts]
        mask = np.hstack([x >= x.max(1, keepdims=True) / 2 for x in draws])  # Each choice keeps a legal action.
        if inside := mask_leaf(space, policy.mask_source):
            inputs[names[space.leaves.index(inside)]] = mask.astype(inside.dtype).reshape(rows, *inside.shape)
        else:
            inputs["mask"] = mask
    return inputs


def _as_program(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    file = io.BytesIO()
    torch.export.save(program, file)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda inputs: {name: x.numpy() for name, x in module(_tensors(inputs)).items()}


def _as_onnx(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> tuple[bytes, Runner]:
    import onnxruntime

    sizes = [{name: {0: "batch"} for name in inputs}]
    model = torch.onnx.export(program, input_names=inputs, output_names=outputs, dynamic_shapes=sizes, verbose=False)
    assert model
    data = model.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda arrays: dict(zip(outputs, session.run(outputs, arrays), strict=True))


def _require_same(found: Arrays, expected: Arrays, rows: int) -> None:
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            raise ValueError(f"its {name} has shape {found[name].shape}, where the policy's has {wanted.shape}")
        exact = wanted.dtype.kind != "f"
        margin = 1e-3 * np.abs(wanted).max(initial=0)
        same = found[name] == wanted if exact else np.isclose(found[name], wanted, 1e-3, margin)
        if (wrong := rows - same.reshape(rows, -1).all(1).sum()) > TIED_ROWS * exact:
            raise ValueError(f"its {name} differs from the policy's for {wrong} of {rows} random observations")


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own internals. What matters to the user is found by running the result."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logger.setLevel(level)


def export(policy: Policy, file: PathLike) -> str:
    """Write a policy as one file that runs without asyncrl, and return a description of its inputs and outputs.

    The file acts as the policy is scored, for a batch of any size. Where that means sampling, it gives the best actions
    as well. It is written only if it agrees with the policy.

    Args:
        policy: A trained policy, as `load` returns it.
        file: A name that ends in .onnx for an ONNX model, or in .pt2 for a `torch.export` program.
    """
    path = Path(file)
    if path.suffix not in (".onnx", ".pt2"):
        raise ValueError(f"an export must be an .onnx file, or a .pt2 file for torch.export; got {path}")
    if path.suffix == ".onnx" and not all(map(importlib.util.find_spec, ONNX_PACKAGES)):
        raise ValueError(f"an ONNX export needs more packages: pip install {' '.join(ONNX_PACKAGES)}")
    module = Deployed(plain_copy(policy)).cpu().eval().requires_grad_(False)
    inputs = _random_inputs(module.policy, 3)
    try:
        with _quietly(), torch.random.fork_rng(devices=[]):
            outputs = {name: x.numpy() for name, x in module(_tensors(inputs)).items()}
            sizes = [{name: {0: torch.export.Dim.DYNAMIC} for name in inputs}]
            program = torch.export.export(module, (_tensors(inputs),), dynamic_shapes=sizes)
            data, run = _as_program(program) if path.suffix == ".pt2" else _as_onnx(program, [*inputs], [*outputs])
            for rows in (1, CHECKED_ROWS):
                batch = _random_inputs(module.policy, rows)
                for _ in range(CHECKED_STEPS if module.policy.state_size else 1):
                    _require_same(run(batch), expected := module.expected(batch), rows)
                    batch = {name: np.roll(x, 1, 0) for name, x in batch.items()}
                    batch |= {"state": expected["next_state"]} if module.policy.state_size else {}
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"{path} was not written, since the export failed: {cause!s:.500}") from error
    write_atomically(path, lambda target: target.write(data))
    lines = [
        f"{kind} {name}: {x.dtype} [{', '.join(['batch', *map(str, x.shape[1:])])}]"
        for kind, arrays in (("input", inputs), ("output", outputs))
        for name, x in arrays.items()
    ]
    return "\n".join(lines)
