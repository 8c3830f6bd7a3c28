import csv
import json
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from click.testing import CliRunner
from gymnasium.envs.registration import EnvSpec
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline as pl
from pipeline.cli.main import main
from tests.helpers import assert_same, eventually

FIXTURE = Path(__file__).with_name("run-version-1")


def invoke(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    torch.set_num_threads(1)
    assert result.exit_code == status, result.output
    return result.output


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def steps_of(folder):
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [int(row["steps"]) for row in rows]


def test_ppo_learns_cartpole_and_leaves_a_whole_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output, folder = invoke("train", "CartPole-v1"), tmp_path / "runs" / "CartPole-v1-ppo-1"
    result = result_of(folder)
    assert result["eval_return"] >= 475
    assert 100_000 <= result["steps"] < 103_000
    assert result["seconds"] > 0
    assert "steps/s" in output and "\x1b" not in output
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(folder)).Reload().Scalars("mean_return")
    assert [event.step for event in events] == steps_of(folder)
    assert "mean return 500.0" in invoke("play", folder, "--episodes", 2)
    assert "already holds run.json" in invoke("train", "CartPole-v1", "--out", folder, status=1)
    assert "Raise --steps" in invoke("train", "--resume", "--out", folder, status=1)
    assert result_of(folder) == result


@pytest.mark.parametrize(
    "flags",
    [
        ["Pendulum-v1", "--prefetch", 1, "--steps", 5000],
        ["Blackjack-v1", "--algo", "dqn", "--steps", 1600],
        ["Pendulum-v1", "--algo", "sac", "--hidden", 32, "--steps", 1100],
    ],
    ids=["ppo", "dqn", "sac"],
)
def test_the_same_seed_gives_the_same_weights(flags, tmp_path, device):
    for name in "ab":
        invoke("train", *flags, "--device", device, "--out", tmp_path / name)
    assert_same(*(dict(torch.load(tmp_path / name / "policy.pt")) for name in "ab"))


def test_ctrl_c_saves_a_checkpoint_that_resumes(tmp_path, python):
    folder, flags = tmp_path / "run", ["CartPole-v1", "--algo", "dqn", "--steps", 10**7]
    trainer = python("-m", "pipeline", "train", *flags, "--out", folder)
    eventually(lambda: (folder / "metrics.csv").exists(), 90)
    assert "Another run is writing" in invoke("train", "--resume", "--out", folder, status=1)
    trainer.send_signal(signal.SIGINT)
    output, errors = trainer.communicate(timeout=30)
    assert trainer.returncode == 130 and "--resume" in output and "Traceback" not in errors
    before = torch.load(folder / "checkpoint.pt")
    done = before["progress"]["steps"]

    refusal = invoke("train", "--resume", "--out", folder, "--algo", "ppo", status=2)
    assert "has algo dqn, not ppo" in refusal
    invoke("train", "--resume", "--out", folder, "--steps", done + 512)
    after = torch.load(folder / "checkpoint.pt")
    assert result_of(folder)["steps"] == steps_of(folder)[-1] == done + 512
    assert steps_of(folder) == sorted(set(steps_of(folder)))
    updates = [checkpoint["states"]["optimizer"]["steps"] for checkpoint in (before, after)]
    assert updates[1] - updates[0] == 512 * 32 / 128
    (replay,) = folder.glob("replay-*")
    obs = pl.ReplayBuffer.load(replay).all()["obs"]
    assert len(obs) == done + 512 and not torch.equal(obs[0], obs[done])


def test_sigterm_during_the_warm_up_saves_a_checkpoint_and_outdates_any_result(tmp_path, python):
    folder, flags = tmp_path / "run", ["--algo", "dqn", "--steps", 10**7, "--min-size", 10**6]
    trainer = python("-m", "pipeline", "train", "CartPole-v1", *flags, "--out", folder)
    eventually(lambda: (folder / "metrics.csv").exists(), 90)
    (folder / "result.json").write_text("{}")
    trainer.terminate()
    trainer.communicate(timeout=30)
    assert 0 < torch.load(folder / "checkpoint.pt")["progress"]["steps"] < 10**6
    assert not (folder / "result.json").exists()


def test_a_stored_run_plays_and_resumes(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    video = tmp_path / "a.mp4"
    assert "over 1 episodes" in invoke("play", folder, "--episodes", 1, "--video", video)
    assert video.stat().st_size > 1000
    invoke("train", "--resume", "--out", folder, "--steps", 4096)
    assert torch.load(folder / "policy.pt")["encoder.normalizer.count"] == 4096
    (folder / "policy.pt").write_bytes(b"junk")
    assert "policy.pt is damaged" in invoke("play", folder, status=1)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["cartpole-v1"], "Did you mean CartPole-v1?"),
        (["LunarLander-v3"], 'pip install ".[box2d]"'),
        (["Pendulum-v1", "--algo", "dqn"], "DQN needs Discrete actions"),
        (["CartPole-v1", "--algo", "sac"], "SAC needs bounded float Box actions"),
        (["CartPole-v1", "--tau", 0.1], "--tau is not a setting of ppo"),
        (["CartPole-v1", "--gamma", 2], "gamma must be between 0 and 1"),
        (["CartPole-v1", "--device", "abacus"], "torch cannot use 'abacus'"),
        (["CartPole-v1", "--algo", "dqn", "--capacity", 10], "min_size is 1000"),
        (["--resume"], "holds no run"),
    ],
)
def test_mistakes_are_explained_and_leave_no_run(args, message, tmp_path):
    result = CliRunner().invoke(main, ["train", *map(str, args), "--out", tmp_path / "run"])
    assert message in result.output and result.exit_code
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.cold
def test_an_environment_from_the_current_folder(tmp_path, run_python):
    (tmp_path / "mine.py").write_text(
        "import gymnasium, os\ngymnasium.register('Mine-v0', 'tests.toys:Counter')\n"
        "os.makedirs('assets', exist_ok=True)\nos.chdir('assets')\n"
    )
    args = ["-P", "-m", "pipeline", "train", "mine:Mine-v0", "--steps", "1e3", "--epochs", 1]
    assert "eval_return 5.0" in run_python(*args)
    assert list(tmp_path.glob("runs/*/policy.pt"))


@pytest.mark.filterwarnings("ignore:.*not in the possible render_modes")
def test_an_environment_that_cannot_render_is_not_filmed(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", EnvSpec("Mine-v0", "tests.toys:Counter"))
    invoke("train", "Mine-v0", "--steps", 1, "--epochs", 1, "--out", tmp_path)
    refusal = invoke("play", tmp_path, "--video", tmp_path / "a.gif", status=1)
    assert "Mine-v0 cannot be filmed" in refusal and "Traceback" not in refusal
