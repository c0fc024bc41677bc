"""A policy as one file that runs without asyncrl: ONNX, or a torch.export program."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Leaf
from asyncrl.nets.copies import plain_copy
from asyncrl.nets.normalizers import ObsNormalizer
from asyncrl.nets.policy import Policy, mask_leaf
from asyncrl.runs.checkpoint import write_atomically
from asyncrl.runs.folder import PathLike

Arrays: TypeAlias = dict[str, np.ndarray]
Runner: TypeAlias = Callable[[Arrays], Arrays]
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
CHECKED_ROWS = 200
TIED_ROWS = 2  # Rounding may tip the choice between two actions that are all but equal, in this many of those rows.


def _name(root: str, leaf: Leaf) -> str:
    return ".".join([root, *map(str, leaf.path)])


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) for name, x in arrays.items()}


class Deployed(nn.Module):
    """Maps a dict of named batches to another, which has the policy's best actions."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def arguments(self, inputs: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        space = self.policy.encoder.space
        obs = space.nest([inputs[_name("obs", leaf)] for leaf in space.leaves])
        return obs, inputs.get("state"), inputs.get("mask")

    def named(self, actions: list[Any], state: Any) -> dict[str, Any]:
        outputs = {_name("action", leaf): x for leaf, x in zip(self.policy.action_space.leaves, actions, strict=True)}
        return outputs if state is None else outputs | {"next_state": state}

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        actions, state = self.policy.best_actions(*self.arguments(inputs))
        pairs = zip(actions, self.policy.action_space.leaves, strict=True)
        return self.named([x.to(getattr(torch, leaf.dtype.name)) for x, leaf in pairs], state)

    def expected(self, inputs: Arrays) -> Arrays:
        actions, state = self.policy.act(*self.arguments(_tensors(inputs)))
        return self.named(self.policy.action_space.split(actions, "action"), None if state is None else state.numpy())


def _random_inputs(policy: Policy, rows: int) -> Arrays:
    """A Box's values are spread as they were in training, so that the normaliser does not clip them all alike."""
    rng, space = np.random.default_rng(rows), policy.encoder.space
    inputs = {}
    for leaf, part in zip(space.leaves, policy.encoder.inputs, strict=True):
        low, high = leaf.bounds()
        if leaf.kind == "Box" and isinstance(part, ObsNormalizer):
            values = (part.shift.numpy() + rng.normal(size=(rows, leaf.size)) / part.scale.numpy()).clip(low, high)
        else:
            values = rng.integers(low, high, (rows, leaf.size), endpoint=True)
        inputs[_name("obs", leaf)] = values.astype(leaf.dtype).reshape(rows, *leaf.shape)
    if policy.state_size:
        inputs["state"] = rng.uniform(-1, 1, (rows, policy.state_size)).astype(np.float32)
    if policy.mask_source:
        counts = [count for leaf in policy.action_space.leaves for count in leaf.counts()]
        draws = [rng.random((rows, count)) for count in counts]
        mask = np.hstack([x >= x.max(1, keepdims=True) / 2 for x in draws])  # Each choice keeps a legal action.
        if inside := mask_leaf(space, policy.mask_source):
            inputs[_name("obs", inside)] = mask.astype(inside.dtype).reshape(rows, *inside.shape)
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
        same = found[name] == wanted if exact else np.isclose(found[name], wanted, 1e-3, 1e-3 * np.abs(wanted).max())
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
    """Writes a policy as one file that runs without asyncrl, and returns a description of its inputs and outputs.

    The file gives the best actions for a batch of any size. It is written only if it agrees with the policy.

    Args:
        policy: This is a trained policy, as `load` returns it.
        file: A name that ends in .onnx gives an ONNX model, and one that ends in .pt2 a `torch.export` program.
    """
    path = Path(file)
    if path.suffix not in (".onnx", ".pt2"):
        raise ValueError(f"an export must be an .onnx file, or a .pt2 file for torch.export; got {path}")
    if path.suffix == ".onnx" and not all(map(importlib.util.find_spec, ONNX_PACKAGES)):
        raise ValueError(f"an ONNX export needs more packages: pip install {' '.join(ONNX_PACKAGES)}")
    module = Deployed(plain_copy(policy)).cpu().eval().requires_grad_(False)
    inputs = _random_inputs(module.policy, 3)
    outputs = module.expected(inputs)
    try:
        with _quietly():
            sizes = [{name: {0: torch.export.Dim.DYNAMIC} for name in inputs}]
            program = torch.export.export(module, (_tensors(inputs),), dynamic_shapes=sizes)
            data, run = _as_program(program) if path.suffix == ".pt2" else _as_onnx(program, [*inputs], [*outputs])
            for rows in (1, CHECKED_ROWS):
                batch = _random_inputs(module.policy, rows)
                _require_same(run(batch), module.expected(batch), rows)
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
