"""Run folders: checkpoints, resuming, loading, evaluating."""

import json
import shutil
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import ROOT, python
from toys import Counter, Quiz

import asyncrl
from asyncrl.algos import BUILT_IN
from asyncrl.devices.device import Placement
from asyncrl.runs import checkpoint
from asyncrl.runs.metrics import read_metrics
from asyncrl.runs.plot import draw
from asyncrl.runs.toml import read_settings
from asyncrl.settings.schema import REMOVED
from asyncrl.train.agent import build
from asyncrl.train.state import restore

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"


def latest(folder):
    return torch.load(folder / "latest.pt", weights_only=True)


def rows_of(folder):
    return list(read_metrics(folder / "metrics.jsonl"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def test_a_version_1_folder_opens_whole(folder):
    expected = json.loads((folder / "expected.json").read_text())
    for name in ("best", "latest"):
        policy = asyncrl.load(folder, checkpoint=name)
        assert policy.act(expected["obs"], deterministic=True)[0].tolist() == expected[name]["actions"]
        assert policy.value(expected["obs"]) == pytest.approx(expected[name]["values"], rel=1e-4)
    assert asyncrl.evaluate(folder, episodes=4)["mean_return"] > 100
    assert read_settings(folder / "settings.toml")["hidden"] == [8]
    rows = rows_of(folder)
    assert asyncrl.run(resume=folder, steps=rows[-1]["steps"] + 1).mean_return > 100
    assert rows_of(folder)[:-1] == rows


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("path", sorted(FORMAT_1.with_name("format-1-more").iterdir()), ids=lambda path: path.name)
def test_version_1_folders_of_other_networks_open_whole(path, tmp_path):
    folder, expected = shutil.copytree(path, tmp_path / "run"), json.loads((path / "expected.json").read_text())
    old, mask = latest(folder), {"mask": np.ones((3, 6))} if "mask" in path.name else {}
    policy = asyncrl.load(folder)
    assert policy.act(expected["obs"], deterministic=True, **mask)[0] == pytest.approx(
        np.array(expected["actions"]), rel=1e-4
    )
    assert policy.value(expected["obs"], **mask) == pytest.approx(expected["values"], rel=1e-4)
    assert asyncrl.evaluate(folder, episodes=1)["episodes"] == 1
    assert asyncrl.run(settings=read_settings(folder / "settings.toml"), steps=1).steps > 0

    # Each weight keeps its own moments and its own target: they lie in the order in which the weights did.
    saved = checkpoint.read(folder / "latest.pt")
    algorithm = build(
        BUILT_IN[saved["settings"]["algo"]], saved["settings"], checkpoint.spaces_in(saved), None, Placement()
    )
    restore(algorithm, saved["agent"])
    flat = [x.flatten() for name, x in old["agent"]["policy"].items() if not name.startswith(("inputs", "reward"))]
    assert torch.equal(algorithm.optimizer.weights, torch.cat(flat))
    assert torch.equal(algorithm.optimizer.state["square"], old["agent"]["optimizer"]["square/weights"])
    if "target" in old["agent"]["tallies"]:
        algorithm.optimizer.weights.copy_(old["agent"]["tallies"]["target"])
        torch.testing.assert_close(algorithm.target.module.state_dict(), algorithm.policy.state_dict())

    resumed = asyncrl.run(resume=folder, steps=old["monitor"]["steps"] + 1)
    kept = read_settings(folder / "settings.toml").keys() & old["settings"].keys() - {"steps"}
    assert len(kept) > 35 and all(resumed.settings[key] == old["settings"][key] for key in kept)
    assert latest(folder)["format"] == 3


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_version_2_folder_opens_whole_and_takes_nothing_from_a_newer_preset(tmp_path):
    folder = shutil.copytree(FORMAT_1.with_name("format-2"), tmp_path / "run")
    old, expected = latest(folder), json.loads((folder / "expected.json").read_text())
    obs = np.array([gym.make(old["settings"]["env"]).reset(seed=seed)[0] for seed in range(3)])
    assert asyncrl.load(folder).value(obs) == pytest.approx(expected["values"], rel=1e-4)
    resumed = asyncrl.run(resume=folder, steps=old["monitor"]["steps"] + 1).settings
    kept = old["settings"] | {"steps": resumed["steps"], "pixel_floor": 0.1, "weight_decay": 0, "lr_decay": 5_000_000}
    kept = {key: value for key, value in kept.items() if key not in REMOVED}
    assert {key: resumed[key] for key in kept} == kept


@pytest.mark.parametrize("algo", ["a3c", "ppo"])
def test_soaps_axes_are_learnt_saved_and_restored(tmp_path, algo):
    settings = {"optimizer": "soap", "hidden": 8, "num_envs": 4, "rollout": 8}
    asyncrl.run("CartPole-v1", algo=algo, steps=1000, workers=2, device="cpu", settings=settings, out=tmp_path)
    saved = latest(tmp_path)
    axes = saved["agent"]["optimizer"]["0/axes0"]
    assert not torch.equal(axes, torch.eye(8))
    asyncrl.run(resume=tmp_path, steps=saved["monitor"]["steps"] + 1, workers=0)
    assert torch.equal(latest(tmp_path)["agent"]["optimizer"]["0/axes0"], axes)


@pytest.mark.parametrize("algo", ["a3c", "sarsa", "ppo", "dqn", "pqn"])
def test_resuming_restores_everything_with_another_worker_count(tmp_path, algo):
    settings = {"lr_decay": True, "log_seconds": 0, "normalize_returns": True, "normalize_obs": True}
    first = asyncrl.run("CartPole-v1", algo=algo, steps=4000, workers=2, settings=settings, out=tmp_path)
    saved = latest(tmp_path)
    idle = asyncrl.run(resume=tmp_path)
    torch.testing.assert_close(idle.policy.state_dict(), first.policy.state_dict(), rtol=0, atol=0)
    assert (idle.steps, idle.mean_return) == (first.steps, first.mean_return)
    with (tmp_path / "metrics.jsonl").open("a") as file:  # as a kill leaves it
        file.write('{"steps": 999999}\n{"steps": 10')
    rows = []
    second = asyncrl.run(
        resume=tmp_path, steps=10**6, workers=0, settings={"lr": 0}, callback=lambda row: not rows.append(row)
    )
    after = latest(tmp_path)["agent"]
    assert second.steps - first.steps == second.settings["num_envs"] * second.settings["rollout"]
    assert second.seconds > first.seconds and second.episodes >= first.episodes
    before = saved["agent"]
    used, newest = second.settings, second.steps - first.steps
    made = used["epochs"] * used["minibatches"] if algo in ("ppo", "pqn") else 1
    made = newest * used["replay_ratio"] / used["batch_size"] if algo == "dqn" else made
    assert after["optimizer"]["0/updates"] - made == before["optimizer"]["0/updates"] > 0
    assert (after["optimizer"]["0/square"] >= 0.95 * before["optimizer"]["0/square"]).all()
    count = "encoder.inputs.0.count"
    assert after["policy"][count] - before["policy"][count] == second.steps - first.steps
    assert torch.equal(after["policy"]["actor.layer0.weight"], before["policy"]["actor.layer0.weight"])
    if algo not in ("a3c", "ppo"):
        assert rows[0]["epsilon"] == pytest.approx(1 - 0.99 * (second.steps + newest / 2) / used["epsilon_steps"])
    steps = [row["steps"] for row in rows_of(tmp_path)]
    assert steps == sorted(set(steps)) and steps[-2:] == [first.steps, second.steps]


def test_a_folder_is_never_overwritten_or_shared(folder, tmp_path):
    before = (folder / "latest.pt").read_bytes()
    with pytest.raises(FileExistsError, match="holds another run"):
        asyncrl.run("CartPole-v1", out=folder)
    with pytest.raises(ValueError, match=r"hidden is \(8,\) in the checkpoint"):
        asyncrl.run(resume=folder, settings={"hidden": 9})
    with pytest.raises(ValueError, match="observations"):
        asyncrl.run("Acrobot-v1", resume=folder)
    with pytest.raises(FileNotFoundError, match="no run to resume"):
        asyncrl.run("CartPole-v1", resume=tmp_path / "none")
    assert (folder / "latest.pt").read_bytes() == before

    def intrude(row):
        done = subprocess.run(
            [sys.executable, "-m", "asyncrl", "run", "--resume", folder], capture_output=True, text=True
        )
        assert "another run is writing" in done.stderr
        with pytest.raises(FileExistsError, match="another run is writing"):
            asyncrl.run(resume=folder)
        return True

    assert asyncrl.run(resume=folder, steps=10**7, callback=intrude).steps < 10**6


def test_a_requeued_job_starts_and_then_resumes_and_a_failed_start_leaves_nothing(tmp_path):
    job = partial(asyncrl.run, "CartPole-v1", steps=10**6, workers=0, out=tmp_path / "run", resume=True)
    with pytest.raises(asyncrl.WorkerError):
        job(env_kwargs={"wrong": 1})
    assert not (tmp_path / "run").exists()
    assert [job(callback=lambda row: True).steps for _ in range(2)] == [1024, 2048]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "foreign", "newer", "gone"])
def test_an_unreadable_checkpoint_is_an_error_that_names_the_file(folder, damage):
    path, saved = folder / "latest.pt", latest(folder)
    data = bytearray(path.read_bytes())
    data[data.index(saved["agent"]["policy"]["actor.weight0"].numpy().tobytes())] ^= 1
    path.write_bytes({"empty": b"", "cut": data[:2000]}.get(damage, data))
    if damage in ("foreign", "newer"):
        torch.save({"w": 1} if damage == "foreign" else {**saved, "format": 99}, path)
    damaged = path.read_bytes()
    if damage == "gone":
        path.unlink()
    with pytest.raises(OSError, match=r"latest\.pt"):
        asyncrl.run("CartPole-v1", out=folder, resume=True)
    assert damage == "gone" or path.read_bytes() == damaged
    expected = json.loads((folder / "expected.json").read_text())
    assert asyncrl.load(folder, checkpoint="best").value(expected["obs"]) == pytest.approx(
        expected["best"]["values"], rel=1e-4
    )


@pytest.mark.parametrize("file", [".latest.pt.partial", "metrics.jsonl"])
def test_a_full_disk_names_the_file_and_leaves_a_whole_checkpoint(folder, file):
    def fill_disk(row):
        (folder / file).unlink(missing_ok=True)
        (folder / file).symlink_to("/dev/full")

    steps = latest(folder)["monitor"]["steps"]
    with pytest.raises(OSError, match=rf"could not write .*{file.strip('.').removesuffix('.partial')}.*No space"):
        asyncrl.run(resume=folder, steps=steps + 3072, callback=fill_disk, settings={"log_seconds": 10})
    assert checkpoint.read(folder / "latest.pt")["monitor"]["steps"] == steps + 3072 * (file == "metrics.jsonl")


def test_the_best_checkpoint_outlasts_a_collapse_and_a_resume_and_is_read_only_when_asked_for(folder):
    good = latest(folder)["monitor"]["steps"]
    collapsed = asyncrl.run(resume=folder, steps=good + 8000, settings={"entropy_weight": 100, "log_seconds": 0})
    torch.testing.assert_close(asyncrl.load(folder).state_dict(), collapsed.policy.state_dict())
    assert asyncrl.evaluate(folder, episodes=4, deterministic=False)["mean_return"] < 50
    assert asyncrl.evaluate(folder, episodes=4, checkpoint="best", deterministic=True)["mean_return"] > 100


def test_init_takes_the_weights_and_starts_the_counts_again(folder):
    result = asyncrl.run(
        "CartPole-v1", algo="a3c", steps=10_000, workers=0, init=folder, settings={"lr": 0, "num_envs": 4}
    )
    assert result.steps < 11_000 and result.mean_return > 100


def test_a_loaded_policy_is_a_plain_module_that_needs_no_simulator(tmp_path):
    result = asyncrl.run(partial(Quiz, "offset", "box"), steps=3000, workers=0, out=tmp_path)
    obs = 5000 + 0.01 * np.eye(3)
    expected = result.policy.act(obs, deterministic=True)[0]
    loading = f"import asyncrl; policy = asyncrl.load('{tmp_path}', checkpoint='latest')"
    assert (
        json.loads(python(f"{loading}; print(policy.act({obs.tolist()}, deterministic=True)[0].tolist())"))
        == expected.tolist()
    )
    exported = torch.export.export(result.policy, (torch.tensor(obs),)).module()
    torch.testing.assert_close(exported(torch.tensor(obs)), torch.tensor(expected))
    with pytest.raises(ValueError, match="env="):
        asyncrl.evaluate(tmp_path)
    with pytest.raises(ValueError, match=r"shape \(4,\); the policy takes \(3,\)"):
        result.policy.act(np.zeros(4))


def test_a_run_with_the_users_model_asks_for_it_again(tmp_path):
    def model(space):
        return torch.nn.Linear(space.shape[0], 5)

    result = asyncrl.run("CartPole-v1", steps=2000, workers=0, model=model, out=tmp_path)
    with pytest.raises(ValueError, match="model="):
        asyncrl.load(tmp_path)
    assert asyncrl.load(tmp_path, model=model).value(np.ones(4)) == result.policy.value(np.ones(4))


def test_evaluation_is_seeded_and_each_env_has_a_fixed_quota(folder, tmp_path):
    def shaky():
        return gym.wrappers.StickyAction(gym.make("CartPole-v1"), 0.7)

    scores = [
        asyncrl.evaluate(folder, episodes=3, seed=s, workers=w, deterministic=False, env=shaky)
        for s, w in ((1, 0), (1, 0), (2, 2))
    ]
    assert scores[0] == scores[1] != scores[2]
    assert asyncrl.evaluate(folder, episodes=3, env_kwargs={"max_episode_steps": 7})["returns"] == [7] * 3
    asyncrl.run(Counter, steps=1, workers=0, out=tmp_path / "counter")
    lengths = iter([1, 50])
    assert (
        asyncrl.evaluate(tmp_path / "counter", env=lambda: Counter(next(lengths)), episodes=2, workers=0)["mean_length"]
        == 25.5
    )


@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_a_video_and_tensorboard(tmp_path, name):
    import imageio.v2 as imageio
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = asyncrl.run("asyncrl/Catch-v0", steps=1000, workers=0, out=tmp_path, settings={"tensorboard": True})
    asyncrl.evaluate(tmp_path, episodes=2, video=tmp_path / name)
    assert [frame.shape[:2] for frame in imageio.mimread(tmp_path / name)] == [(160, 160)] * 9
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert board.Scalars("episodes")[-1].value == result.episodes
    assert board.Scalars("approx_kl")[-1].value == pytest.approx(result.metrics["approx_kl"])


def test_seeds_form_a_band_and_names_stay_text(tmp_path):
    for name, seed, key in (("a", 1, "_a$^$"), ("b", 2, "_a$^$"), ("other", 1, "c")):
        asyncrl.run("CartPole-v1", steps=3000, workers=0, seed=seed, settings={"info_last": key}, out=tmp_path / name)
    figure = draw([tmp_path], "seconds", None)
    figure.savefig(tmp_path / "plot.png")
    labels = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert labels == ["info_last=_a$^$ (2 seeds)", "info_last=c"]
    with pytest.raises(ValueError, match="Did you mean 'mean_return'"):
        draw([tmp_path], "steps", ["mean_retrun"])
    assert draw([tmp_path], "steps", ["entropy"]).axes[0].lines[0].get_ydata()[0] == pytest.approx(0.69, abs=0.01)


def test_a_long_log_is_thinned_and_an_empty_one_is_named(tmp_path):
    (tmp_path / "settings.toml").write_text("")
    (tmp_path / "metrics.jsonl").write_text("")
    with pytest.raises(ValueError, match="no rows yet"):
        draw([tmp_path], "steps", None)
    rows = (json.dumps({"steps": n, "mean_return": 2 * n + n % 2}) for n in range(40_000))
    (tmp_path / "metrics.jsonl").write_text("\n".join(rows))
    x, y = draw([tmp_path], "steps", None).axes[0].lines[0].get_data()
    assert 2000 <= len(x) <= 4000 and x[-1] > 39_980 and y == pytest.approx(2 * x + 0.5)


@pytest.mark.parametrize("algo", ["a3c", "ppo"])
def test_an_evaluation_process_scores_the_newest_weights(algo):
    settings = {"eval_episodes": 40, "log_seconds": 0.1}
    result = asyncrl.run(
        Quiz,
        algo=algo,
        workers=1,
        steps=10**9,
        time_limit=60,
        settings=settings,
        target_return=0.9,
    )
    assert result.metrics["eval_return"] > 0.7
