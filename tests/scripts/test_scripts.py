"""Every script, briefly."""

import os
import re
import subprocess

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("separate_processes.py", "The same bits"),
        pytest.param(
            "chaos.py --seconds 10 --interval 0.25",
            r"rows checked under \d\d+ signals",
            marks=pytest.mark.cold,  # it signals its own descendants
        ),
        (
            "check_environments.py --steps 120 Taxi-v4 Hopper-v5 ALE/Breakout-v5 "
            "MiniGrid-DoorKey-5x5-v0 simple_spread_v4",
            r"(?s)(rows equal.*){5}",
        ),
        ("recipes/ape_x.py --steps 2000", r"greedy return \d"),
        ("recipes/ape_x.py --pong --steps 1100", r"greedy return -2\d"),
        ("recipes/communicating_agents.py --steps 1500", r"greedy return [01]\."),
        ("recipes/cem_rl.py --generations 3 --updates 5", r"\d+ individuals evaluated"),
        ("recipes/impala.py --steps 40000", r"return (\d\d\d|[4-9]\d)\."),
        ("examples/ppo_from_vector_env.py vector --steps 15000", r"return (\d\d\d|[5-9]\d)\."),
        ("examples/ppo_from_vector_env.py pipeline --steps 15000", r"return (\d\d\d|[5-9]\d)\."),
        ("examples/sb3_policy.py", r"(?s)return (\d\d\d|[3-9]\d)\..*TensorDict.*advantage"),
        ("bench/collect.py recurrent --peers --rounds 1 --seconds 0.1", r"recurrent +\| \d"),
        ("bench/features.py --only=collect --rounds 1 --seconds 0.1", r"`collect` +\| \d"),
        ("bench/scale.py --quick", r"--help` +\| \d"),
        ("bench/gpu.py --device cpu --seconds 0.005 --rows 8192", r"(?s)Upload.*Sampling.*Scaling"),
        ("bench/replay.py --no-peers --rows 4096 --seconds 0.02", r"GAE over 128 x 64 +\| \d"),
    ],
    ids=lambda value: value.split()[0] if ".py" in value else "",
)
def test_script(command, expected, run_python):
    script, *args = command.split()
    output = run_python(ROOT / "scripts" / script, *args)
    assert re.search(expected, output), output


def test_the_slurm_script_runs_a_job(tmp_path, shell_variables):
    """With stand-ins for Slurm, and for this node's name."""
    (tmp_path / "srun").write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    (tmp_path / "hostname").write_text("#!/bin/sh\necho 127.0.0.1\n")
    for name in ("srun", "hostname"):
        (tmp_path / name).chmod(0o755)
    (tmp_path / "job.py").write_text(
        "import sys, pipeline as pl\n"
        "spec = pl.Spec('CartPole-v1', workers=1, total_steps=1000)\n"
        "if __name__ == '__main__':\n"
        "    with pl.connect(spec, sys.argv[1]) as pipe:\n"
        "        print(sum(chunk.steps for chunk in pipe))\n"
    )
    variables = shell_variables | {
        "SLURM_JOB_ID": str(os.getpid()),
        "LISTEN": "127.0.0.1",
    }
    command = ["bash", ROOT / "scripts" / "slurm.sbatch", "job.py:spec", "1", "python", "job.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env=variables, timeout=90)
    assert output.strip() == b"1024"
