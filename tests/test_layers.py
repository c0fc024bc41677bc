import ast
import graphlib
import importlib
import inspect
import re
import sys

import pytest
from support import ROOT, python

from asyncrl.algos import BUILT_IN
from asyncrl.settings.resolve import own_fields
from asyncrl.settings.schema import RunConfig

CORE = {"asyncrl.core", "numpy", "cloudpickle"}
SAMPLER = CORE | {"asyncrl.sampler", "asyncrl._csampler", "gymnasium", "ale_py", "pettingzoo"}
NETS = {"asyncrl.nets", "torch", "numpy"}
SETTINGS = {"asyncrl.settings", "asyncrl.core"}
DEVICES = NETS | {"asyncrl.devices", "asyncrl.core"}
LEARNING = DEVICES | SETTINGS | {"asyncrl.learning"}
ALGOS = NETS | {"asyncrl.algos", "asyncrl.learning", "asyncrl.settings"}
RUNS = NETS | SETTINGS | {"asyncrl.runs", "matplotlib", "onnxruntime", "wandb"}
TRAIN = SAMPLER | ALGOS | RUNS | {"asyncrl.devices", "asyncrl.train", "asyncrl.torch", "imageio"}
ALLOWED = {
    "core": CORE,
    "sampler": SAMPLER,
    "_csampler": SAMPLER,
    "torch": CORE | {"torch"},
    "nets": NETS,
    "settings": SETTINGS,
    "devices": DEVICES,
    "learning": LEARNING,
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
            if parts[0] not in sys.stdlib_module_names and name not in ("asyncrl.core.spaces", "asyncrl.core.padding"):
                assert ".".join(parts[:2] if parts[0] == "asyncrl" else parts[:1]) in ALLOWED[layer], (path, name)


def test_imports_have_no_circle():
    graph = {module: set(imports(path)) & set(SOURCES) for module, path in SOURCES.items() if module != "asyncrl"}
    assert graph["asyncrl.train.run"] >= {"asyncrl.train.trainer", "asyncrl.runs.toml"}  # Both forms are seen.
    graphlib.TopologicalSorter(graph).prepare()  # This raises CycleError.


def strings_in_code(path):
    tree = ast.parse(path.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_nothing_above_algos_knows_an_algorithms_name_keys_or_metrics():
    keys = {key for algorithm in BUILT_IN.values() for key in own_fields(algorithm)}
    keys |= {"approx_kl", "entropy", "explained_variance", "q_loss", "log_std", "log_temperature"}
    names = set(BUILT_IN) - {RunConfig().algo}
    for module, path in SOURCES.items():
        is_outside = re.match(r"asyncrl\.(train|runs|cli|settings|learning|devices)\.", module)
        if is_outside and path.suffix == ".py" and path.stem != "migrations":
            for text in strings_in_code(path):
                words = set(re.findall(r"\w+_\w+", text)) | {text, *re.findall(r"(\w+)=", text)}
                assert not words & (keys | names), (path, text)


@pytest.mark.parametrize("source", sorted(PACKAGE.rglob("*.pyx")), ids=lambda path: path.name)
def test_each_kernels_stub_names_what_the_kernel_has(source):
    module = importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))

    def declared(body):
        return {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}

    stub = declared(ast.parse(source.with_suffix(".pyi").read_text()).body)
    assert set(re.findall(r"^def (\w+)", source.read_text(), re.MULTILINE)) <= set(stub)
    pairs = [(getattr(module, name), node) for name, node in stub.items()]
    for real, node in pairs:
        if isinstance(node, ast.ClassDef):
            pairs += [(getattr(real, name), method) for name, method in declared(node.body).items() if name[0] != "_"]
        elif callable(real):
            assert len(inspect.signature(real).parameters) == len(node.args.args + node.args.kwonlyargs), real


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
