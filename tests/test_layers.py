import ast
import re
import sys

import pytest
from support import ROOT, python

CORE = {"asyncrl.core", "numpy", "cloudpickle"}
SAMPLER = CORE | {"asyncrl.sampler", "asyncrl._csampler", "gymnasium", "ale_py"}
TRAIN = SAMPLER | {"asyncrl.train", "asyncrl.algos", "asyncrl.torch", "torch", "matplotlib", "imageio"}
ALLOWED = {
    "core": CORE,
    "sampler": SAMPLER,
    "_csampler": SAMPLER,
    "torch": CORE | {"torch"},
    "algos": {"asyncrl.algos", "torch", "numpy"},
    "train": TRAIN,
    "cli": TRAIN | {"asyncrl", "asyncrl.cli", "tqdm"},
}


def imports(path):
    if path.suffix != ".py":
        return re.findall(
            r"^\s*(?:from|c?import) (?!libc|cpython|cython|posix)([\w.]+)", path.read_text(), re.MULTILINE
        )
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return plain + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]


@pytest.mark.parametrize("layer", ALLOWED)
def test_imports_point_down(layer):
    package = ROOT / "asyncrl"
    files = [
        path for path in (*package.glob(f"{layer}/*"), *package.glob(f"{layer}.*")) if path.suffix in (".py", ".pyx")
    ]
    assert files
    for path in files:
        for name in imports(path):
            parts = name.split(".")
            if parts[0] not in sys.stdlib_module_names:
                assert ".".join(parts[:2] if parts[0] == "asyncrl" else parts[:1]) in ALLOWED[layer], (path, name)


def test_each_kernel_has_a_stub():
    assert all(path.with_suffix(".pyi").exists() for path in (ROOT / "asyncrl").rglob("*.pyx"))


def test_light_parts_stay_light():
    loaded = python("""
        import contextlib, io, sys, asyncrl, asyncrl.cli
        asyncrl.Ring, asyncrl.Store, asyncrl.SharedRMSProp, asyncrl.ReplayMemory
        asyncrl.Workers(print).join()
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            asyncrl.cli.main(["run", "--help"])
        print("torch" in sys.modules, "gymnasium" in sys.modules)
        asyncrl.make_vec("CartPole-v1").reset(), asyncrl.collect
        print("torch" in sys.modules)
    """)
    assert loaded.split() == ["0", "False", "False", "False"]
