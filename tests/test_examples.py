"""The examples, the README's code and the docs' code run."""

import re

import pytest
from support import ROOT, succeed

# The range of the last number that each example prints. inventory.py and td3.py have tests of their own.
EXPECTED = {
    "c_cartpole": (475, 500),
    "ppo_on_collect": (300, 500),
    "stable_baselines": (100, 500),
    "hogwild_torch": (0, 0.05),
    "hogwild_numpy": (0, 0.05),
    "actors_and_replay": (0.7, 1),
    "two_models": (0, 0.3),
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in (ROOT / "examples").glob("*.py")} - {"inventory", "td3"})
)
def test_example(name):
    least, most = EXPECTED[name]
    assert least <= float(succeed(ROOT / "examples" / f"{name}.py", module=None).split()[-1]) <= most


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_pages_code_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join([*blocks, "print('done')"]))
    assert succeed(tmp_path / "page.py", module=None, cwd=tmp_path).endswith("done\n")


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
