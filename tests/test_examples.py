"""The examples, the README's code and the docs' code run."""

import re
import shlex

import pytest
from support import ROOT, command, succeed

TESTED_ELSEWHERE = {"demonstrations", "her", "inventory", "mappo", "quantile_dqn", "td3"}
# This is the range of the last number that each of the other examples prints.
EXPECTED = {
    "c_cartpole": (475, 500),
    "ppo_on_collect": (300, 500),
    "stable_baselines": (100, 500),
    "hogwild_torch": (0, 0.05),
    "hogwild_numpy": (0, 0.05),
    "actors_and_replay": (0.7, 1),
    "two_models": (0, 0.3),
    "curiosity": (0.9, 1),
    "pointer": (0.8, 1),
    "memories": (0.8, 1),
    "warm_start": (-230, -90),
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


@pytest.mark.parametrize("name", sorted({path.stem for path in (ROOT / "examples").glob("*.py")} - TESTED_ELSEWHERE))
def test_example(name):
    least, most = EXPECTED[name]
    assert least <= float(succeed(ROOT / "examples" / f"{name}.py", module=None).split()[-1]) <= most


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text() and page != TUTORIAL], ids=lambda page: page.name
)
def test_a_pages_code_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join([*blocks, "print('done')"]))
    assert succeed(tmp_path / "page.py", module=None, cwd=tmp_path).endswith("done\n")


def test_the_tutorial_runs_from_top_to_bottom(tmp_path):
    """A block of Python that starts with a file's name is saved under it, and any other is run."""
    text, printed = TUTORIAL.read_text(), []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            for program, *words in map(shlex.split, block.splitlines()):
                assert program == "asyncrl"
                done = command(*words, cwd=tmp_path)
                assert done.returncode == 0, done.stdout + done.stderr
                printed.append(done.stderr + done.stdout)
        elif named := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / named[1]).write_text(block)
        else:
            (tmp_path / "block.py").write_text(block)
            succeed(tmp_path / "block.py", module=None, cwd=tmp_path)
    quoted = re.findall(r"^\| `(.*?)` \|", text.partition("## Compare two")[0], re.MULTILINE)
    assert len(quoted) == 3 and all(re.search(line.replace("...", ".*"), printed[0]) for line in quoted), printed[0]
    rows = re.findall(r"^(lr=\S+) +([\d.]+) \[.*\] +[\d.]+ \[.*\] +3 +10,240 ", printed[4], re.MULTILINE)
    assert [label for label, _ in rows] == ["lr=0.001", "lr=0.0001"] and float(rows[0][1]) > float(rows[1][1])
    assert (tmp_path / "plot.png").exists()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
