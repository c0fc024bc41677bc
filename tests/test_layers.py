import ast
import graphlib
import re
import sys

import pytest
from support import ROOT, python

from asyncrl.algos import BUILT_IN

CORE = {"asyncrl.core", "numpy", "cloudpickle"}
SAMPLER = CORE | {"asyncrl.sampler", "asyncrl._csampler", "gymnasium", "ale_py"}
NETS = {"asyncrl.nets", "torch", "numpy"}
ALGOS = NETS | {"asyncrl.algos", "asyncrl.core"}
RUNS = NETS | {"asyncrl.runs", "asyncrl.core", "matplotlib"}
TRAIN = SAMPLER | ALGOS | RUNS | {"asyncrl.train", "asyncrl.torch", "imageio"}
ALLOWED = {
    "core": CORE,
    "sampler": SAMPLER,
    "_csampler": SAMPLER,
    "torch": CORE | {"torch"},
    "nets": NETS,
    "algos": ALGOS,
    "runs": RUNS,
    "train": TRAIN,
    "cli": TRAIN | {"asyncrl", "asyncrl.cli", "tqdm"},
}
PACKAGE = ROOT / "asyncrl"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py*")
    if path.suffix in (".py", ".pyx")
}


def imports(path):
    if path.suffix != ".py":
        return re.findall(
            r"^\s*(?:from|c?import) (?!libc|cpython|cython|posix)([\w.]+)", path.read_text(), re.MULTILINE
        )
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    froms = [(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    return plain + [f"{module}.{name}" if f"{module}.{name}" in SOURCES else module for module, name in froms]


@pytest.mark.parametrize("layer", ALLOWED)
def test_imports_point_down(layer):
    files = [path for module, path in SOURCES.items() if module.split(".")[1:2] == [layer]]
    assert files
    for path in files:
        for name in imports(path):
            parts = name.split(".")
            if parts[0] not in sys.stdlib_module_names and name != "asyncrl.core.spaces":  # the one space tree
                assert ".".join(parts[:2] if parts[0] == "asyncrl" else parts[:1]) in ALLOWED[layer], (path, name)


def test_imports_have_no_circle():
    graph = {module: set(imports(path)) & set(SOURCES) for module, path in SOURCES.items() if module != "asyncrl"}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("asyncrl.train.backends.cpu") < order.index("asyncrl.train.backends.cuda")


def test_nothing_outside_algos_tests_an_algorithms_name():
    for module, path in SOURCES.items():
        if path.suffix == ".py" and not module.startswith(("asyncrl.algos", "asyncrl.runs.migrations")):
            tests = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare)]
            named = {node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)}
            assert not named & set(BUILT_IN), path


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
