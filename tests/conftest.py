import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest
import torch

from tests import warm
from tests.helpers import OFFLINE, ROOT

pytest.register_assert_rewrite("tests.replay.model")


#: The run must not end with one core on a long test. And while one test compiles the replay
#: kernels, the others that start should be ones that need none, or each would compile them too.
_FIRST = ["test_ray", "test_network", "the_model[cpu]", "test_schedules", "ppo_learns"]
_FIRST += ["tests/policy", "test_docs", "test_scripts"]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [name not in item.nodeid for name in _FIRST])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_addoption(parser):
    parser.addoption("--schedules", type=int, default=3000, help="for the protocol simulation")
    parser.addoption("--gib", type=float, default=0.5, help="of the column in the large save")
    parser.addoption("--cold", action="store_true", help="start all processes as users do")


@pytest.fixture(autouse=True, scope="session")
def _environment(tmp_path_factory):
    """Tests and their children use no display and none of the user's keys."""
    os.environ |= {
        "PIPELINE_KEY": "a key that only the tests ever use",
        "XDG_CONFIG_HOME": str(tmp_path_factory.mktemp("config")),
        "SDL_VIDEODRIVER": "dummy",
        "SDL_AUDIODRIVER": "dummy",
        "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]),
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells ignore it in background jobs
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def _warm_server(_environment):
    with warm.server():
        yield


@pytest.fixture(autouse=True)
def cold(request, monkeypatch):
    """Whether this test's processes are fresh interpreters."""
    if request.node.get_closest_marker("cold") or request.config.getoption("--cold"):
        return True
    request.getfixturevalue("_warm_server")
    monkeypatch.setattr("pipeline.launch.local.start_supervisor", warm.Supervisor)
    return False


@pytest.fixture
def endpoint():
    folder = tempfile.mkdtemp(dir="/tmp")
    yield f"ipc://{folder}/socket"
    shutil.rmtree(folder)


@pytest.fixture
def python(tmp_path, cold):
    """Starts `python ARGS` in the test's folder, and kills it afterwards if it is still there."""

    def start(*args, **options):
        args, options = list(map(str, args)), {"cwd": tmp_path} | options
        if cold:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen([sys.executable, *args], text=True, **pipes, **options)
        else:
            process = warm.Python(args, **options)
        started.enter_context(process)
        started.callback(process.kill)
        return process

    with ExitStack() as started:
        yield start


@pytest.fixture
def run_python(python):
    """Runs `python ARGS` to a clean end, and returns all that it printed."""

    def run(*args):
        process = python(*args)
        said = "".join(process.communicate(timeout=170))
        assert process.returncode == 0, said
        return said

    return run


@pytest.fixture
def shell_variables(tmp_path, cold):
    """This process's, with the test's folder and then `python` and `pipeline` first on PATH."""
    commands = os.path.dirname(sys.executable) if cold else warm.folder()
    return os.environ | {"PATH": os.pathsep.join([str(tmp_path), commands, os.environ["PATH"]])}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def namespaces():
    if not shutil.which("ip") or subprocess.run([OFFLINE, "true"]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
