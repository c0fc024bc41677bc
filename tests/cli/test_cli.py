import json
import os
import pty
import re
import signal
import termios
from pathlib import Path

import pytest
import torch
from support import ROOT, TOYS, as_json, command, launched, wait_until

import asyncrl
from asyncrl.cli import main
from asyncrl.cli.progress import pace


@pytest.fixture
def cli(capsys):
    def call(*args):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        status = main(list(map(str, args)))
        assert {number: signal.getsignal(number) for number in handlers} == handlers
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize("algo", ["a3c", "ppo", "dqn"])
def test_atari_needs_no_import_and_standard_output_is_one_json_object(algo):
    row = as_json(
        "run",
        "ALE/Pong-v5",
        "--algo",
        algo,
        "--steps",
        600,
        "--set",
        "num_envs=2",
        "--set",
        "replay_size=1e3",
        "--set",
        "replay_start=100",
    )
    assert 600 <= row["steps"] < 800
    assert row["steps_per_second"] == pytest.approx(row["steps"] / row["seconds"])
    assert (row["episodes"], row["mean_return"], row["reached_target"]) == (0, None, False)


def test_a_target_needs_100_episodes_and_a_time_limit_stops_a_run(cli):
    flags = "run", f"{TOYS}:Counter", "--env-arg", "length=300", "--target-return", 0, "--workers", 0, "--json"
    assert not json.loads(cli(*flags, "--steps", 20_000)[1])["reached_target"]
    assert json.loads(cli(*flags)[1])["episodes"] == 128
    timed = json.loads(cli("run", "CartPole-v1", "--algo=a3c", "--steps=1e12", "--time-limit=0.5", "--json")[1])
    assert timed["stop_reason"] == "time_limit" and timed["seconds"] < 10


def test_what_an_env_prints_stays_out_of_the_json(tmp_path):
    noise = "print('loading'); import ctypes; ctypes.CDLL(None).puts(b'banner')"
    (tmp_path / "noisy.py").write_text(f"{noise}\nimport gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    assert as_json("run", f"{tmp_path}/noisy.py:make", "--steps", 1)["steps"] > 0


def test_plain_lines_and_the_summary(cli):
    status, out, err = cli("run", "CartPole-v1", "--set", "steps=2e3", "--seed", 7)
    assert status == 0 and "\r" not in err and "steps/s" in err
    assert "2,048 steps" in out and "seed 7" in out and re.search(r"time: env .* \d+%, inference \d+%", out)


@pytest.mark.parametrize(
    ("slowest", "row", "remedy"),
    [
        ("env", {}, "more --workers"),
        ("waiting", {}, "an equal share of the cores"),
        ("inference", {}, "--set num_envs=16"),
        ("learning", {}, "a smaller network"),
        ("learning", {"replay_ratio": 4}, "a lower replay_ratio"),
    ],
)
def test_the_remedy_is_for_the_phase_that_takes_longest(slowest, row, remedy):
    shares = dict.fromkeys(("env", "inference", "learning", "waiting"), 0.2) | {slowest: 0.4}
    assert remedy in pace(row | {"time_shares": shares}, {"num_envs": 8})


def test_lists_and_numbers_as_people_type_them(cli, tmp_path):
    flags = "run", f"{ROOT}/examples/inventory.py:make", "--workers=0", "--steps=1", "--set=mask=obs:fits", "--json"
    typed = "--set=info_sum=[lost_sales, stock]", "--set=info_last=stok", "--target-return", "-1e2"
    status, out, err = cli(*flags, *typed, "--set", "convs=(16,8,4)", "--out", tmp_path)
    assert status == 0 and [key for key in json.loads(out) if "/" in key] == ["info/lost_sales", "info/stock"]
    assert "warning: no episode's info has had 'stok'" in err and "warning: the setting convs has no effect" in err
    assert "target_return = -100.0" in (tmp_path / "settings.toml").read_text()
    assert "(sampled actions)" in cli("eval", tmp_path, "--episodes=1")[1]
    assert "(greedy actions)" in cli("eval", tmp_path, "--episodes=1", "--deterministic")[1]
    assert "1 of them cut short" in cli("eval", tmp_path, "--episodes=1", "--max-episode-steps=5")[1]
    status, _, err = cli("eval", tmp_path, "--video", tmp_path / "film.gif")
    assert status == 2 and "takes no argument 'render_mode'" in err


def test_the_summary_says_what_is_wrong_and_where_the_time_went(cli):
    def summary(env, *flags):
        return cli("run", env, "--seed=1", *flags)[1]

    assert "No reward was ever seen" in summary(f"{TOYS}:Barren", "--steps=1")
    wild = summary("CartPole-v1", "--steps=12000", "--set=lr=3", "--set=action_floor=0", "--workers=0")
    assert "entropy is gone" in wild and ("not risen" in wild or "fell from" in wild)
    assert "the pace:" in summary("CartPole-v1", "--steps=12000", "--workers=0").splitlines()[-1]  # No advice follows.
    slow = summary(f"{TOYS}:Slow", "--steps=1", "--env-arg=seconds=0.01", "--set=num_envs=1", "--workers=1")
    assert int(re.search(r"env .*? (\d+)%", slow)[1]) > 50


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    code = f"import os, asyncrl.cli; os.dup2({theirs}, 2); asyncrl.cli.main()"
    with launched("-c", code, "run", "CartPole-v1", "--steps", 3000, module=None, pass_fds=[theirs]):
        pass
    screen = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "\r100%|" in screen and "return" in screen and "steps/s" in screen and "left" in screen


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["CartPole-v1", "--algo", "a2c"], "Did you mean 'a3c'"),
        (["CartPole-v1", "--set", "gama=1"], "Did you mean 'gamma'"),
        (["CartPole-v1", "--set", "gamma=1.5"], "gamma must be a number from 0 up to 1; got 1.5"),
        (["CartPole-v1", "--set", "lr=1e999"], "lr must be"),
        (["CartPole-v1", "--set", "n_step=two"], "n_step must be a whole number from 1 up to 1,000, or auto; got"),
        (["CartPole-v1", "--steps", "1.5"], "steps must be a whole number"),
        (["CartPole-v1", "--steps", "1,000"], "steps must be a whole number from 1, with no commas"),
        (["CartPole-v1", "--workers", "100000"], "up to 1,024"),
        (["CartPole-v1", "--device", "gpu"], "auto, cpu, cuda or cuda:N"),
        (["CartPole-v1", "--algo", "a3c", "--device", "cuda"], "CPUs only"),
        (["Pendulum-v1", "--algo", f"{ROOT}/examples/td3.py:TD3", "--set", "lstm=8"], "lstm needs"),
        (["CartPole-v1", "--config", "missing.toml"], "missing.toml: No such file"),
        (["CartPole-v1", "--seeds", "1,1"], "must differ"),
        (["no_such_module:Env-v0"], "cannot be imported"),
        (["Missing-v0"], "write module:Missing-v0"),
        (["CartPole-v1", "--algo", "os:getcwd"], "a subclass of asyncrl.Algorithm"),
        (["CartPole-v1", "--set", "convs=(16,8)"], "a list of 3 values"),
        ([], "an env is needed"),
    ],
)
def test_bad_usage_is_refused_before_any_process_starts(cli, monkeypatch, flags, message):
    monkeypatch.delattr(os, "fork")
    status, out, err = cli("run", *flags)
    assert (status, out) == (2, "") and message in err and err.count("\n") == 1
    assert os.listdir() == []


@pytest.mark.parametrize(("flag", "inner"), [("--seed=1", "."), ("--seeds=1,2", "seed-2"), ("--ranks=2", ".")])
def test_a_run_has_a_new_folder_unless_it_is_given_one(flag, inner):
    done = command("run", f"{TOYS}:Counter", "--steps=1", "--workers=0", "--set=rollout=8", flag)
    (folder,) = Path("runs").iterdir()
    assert folder.name.startswith("toys-Counter-") and str(folder) in done.stdout and str(folder) in done.stderr
    assert asyncrl.evaluate(folder / inner, env=f"{TOYS}:Counter", episodes=1)["mean_length"] == 5


def test_a_crash_saves_first_and_the_next_run_has_another_folder(cli):
    for _ in range(2):
        flags = "--workers=0", "--set=rollout=8", "--set=num_envs=2"
        status, _, err = cli("run", f"{TOYS}:Faulty", *flags)
        assert status == 1 and ", in runs/toys-Faulty-" in err
    assert [torch.load(path)["monitor"]["steps"] for path in Path("runs").glob("*/latest.pt")] == [32, 32]


def test_a_torchrun_job_that_starts_again_finds_its_folder(cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    folders = []
    for job in ("first", "first", "second"):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)
        folders.append(json.loads(cli("run", "CartPole-v1", "--steps=1", "--workers=0", "--json")[1])["out"])
    assert folders[0] == folders[1] != folders[2]


def test_what_cannot_be_done_here(cli):
    assert "needs Discrete actions" in cli("run", "Pendulum-v1", "--algo", "dqn")[2]
    assert "Lower replay_size" in cli("run", "CartPole-v1", "--algo", "dqn", "--set", "replay_size=1e12")[2]
    assert "of memory" in cli("run", "asyncrl/Catch-v0", "--set", "num_envs=1e6", "--set", "rollout=1e5")[2]
    assert "needs Box actions" in cli("run", "CartPole-v1", "--algo", "sac")[2]
    assert "Lower hidden" in cli("run", "CartPole-v1", "--set", f"hidden={[16384] * 100}")[2]
    assert (
        "Lower replay_size"
        in cli(
            "run",
            "ALE/Pong-v5",
            "--algo=dqn",
            "--set=replay_size=5e7",
            "--set=frame_size=160",
            "--set=convs=(1,9,9)",
            "--workers=0",
            "--set=num_envs=1",
            "--device=cpu",
        )[2]
    )
    status, _, err = cli("run", "CartPole-v1", "--device", f"cuda:{99 * torch.backends.cuda.is_built()}")
    assert status == 2 and "was asked for" in err


def test_a_runs_settings_repeat_it_also_when_saved_on_windows(cli, tmp_path):
    def score(*flags):
        row = json.loads(cli("run", *flags, "--json")[1])
        return row["steps"], row["mean_return"]

    text = 'it\'s "quoted" \\ é\n\x7f'
    flags = f"{TOYS}:Counter", "--workers=0", "--set=steps=2_000", "--set=hidden=8,8", f"--env-arg=ending={text}"
    first = score(*flags, "--out", tmp_path / "run")
    settings, windows = tmp_path / "run" / "settings.toml", tmp_path / "windows.toml"
    windows.write_text(settings.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert score("--config", settings) == score("--config", windows) == first
    assert score("--config", windows, "--steps", 1)[0] == 1024
    windows.write_text(settings.read_text(), encoding="utf-16")
    assert "save it as UTF-8" in cli("run", "--config", windows)[2]


def test_a_users_whole_job(cli, tmp_path):
    """Train, Ctrl-C, resume, evaluate, plot and load. The simulator raises at an illegal action."""
    run, script = tmp_path / "run", ROOT / "examples" / "inventory.py"
    settings = "--set=mask=obs:fits", "--set=info_sum=lost_sales", "--set=info_last=stock", "--seed=1"
    with launched("run", f"{script}:make", *settings, "--out", run) as process:
        wait_until((run / "metrics.jsonl").exists, 60)
        os.killpg(process.pid, signal.SIGINT)
    trained = json.loads(cli("run", "--resume", run, "--steps", 80_000, "--json")[1])
    scores = json.loads(cli("eval", run, "--episodes", 40, "--json")[1])
    assert cli("plot", run, "--out", tmp_path / "plot.png")[0] == 0
    action, _ = asyncrl.load(run).act({"stock": [20], "weekday": 5, "fits": [1, 0, 0, 0]})

    assert (process.returncode, action) == (130, 0)
    assert scores["mean_return"] > 120 and 0 < scores["info/lost_sales"] < 25 and 0 < trained["info/stock"] < 20
    assert json.loads(cli("eval", run, "--env-arg", "demand=0", "--json")[1])["info/lost_sales"] == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
