import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest
from browsing import browser  # noqa: F401
from hypothesis import HealthCheck, settings
from support import write_shapes

# Tiny models gain nothing from threads, and child processes must compute as this one does.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--light", metavar="VENV", help="An environment with afield[serve] alone.")


@pytest.fixture(autouse=True, scope="session")
def own_home(tmp_path_factory):
    """Tests neither read nor fill the user's feature cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AFIELD_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("AFIELD_FEATURE_CACHE_GB", raising=False)
        yield


@pytest.fixture(autouse=True)
def no_network(request, monkeypatch):
    """Only tests marked `network` or `slow` can look up a host other than this one."""
    if any(request.node.get_closest_marker(name) for name in ("network", "slow")):
        return
    resolve = socket.getaddrinfo

    def only_local(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_local)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the sample data in ../shared, which is not part of the repository")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Domains red, green, blue and grey; classes bar, box and dot. Copy it before changing it."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A finished run that has learnt the shapes, with grey held out."""
    from support import train_tiny

    out = tmp_path_factory.mktemp("trained") / "run"
    settings = {"optim.fresh_lr": 2e-3, "model.drop_patches": 0, "augment.min_area": 1}
    settings["train.precision"] = "float32"  # The same model, whether or not the CPU has bfloat16.
    return train_tiny(shapes, out, steps=60, eval_every=20, set=settings)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""
    from afield.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
