"""What every test shares: a `device` to run on, a seed, and a cache of its own."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import support.planted  # noqa: F401
import torch

import cupola
from cupola import _core


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # The workers already fill the cores.


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A job in the background ignores Ctrl-C, and so would the processes that tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _cache_folder(tmp_path_factory):
    """Temporary, unless CUPOLA_TEST_CACHE names one to keep between runs.

    A cache remembers the last GPU of each architecture, and `target=` plans for that one. So that
    no test depends on which GPU an earlier one saw, a file stands where this cache would keep them.
    """
    folder = Path(os.environ.get("CUPOLA_TEST_CACHE") or tmp_path_factory.mktemp("cache"))
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / "targets", ignore_errors=True)
    (folder / "targets").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUPOLA_CACHE_DIR", str(folder))
        yield


def pytest_fixture_setup(fixturedef):
    """A shared fixture is made before `_seed` runs, and would draw what the last test left."""
    if fixturedef.scope != "function":
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def tried(tmp_path, monkeypatch):
    """Gives the candidates that were timed or rejected since it was last called."""
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path / "dump"))

    def take():
        candidates = []
        for path in (tmp_path / "dump").glob("*.tuning.json"):
            candidates += json.loads(path.read_text())["candidates"]
            path.unlink()
        return candidates

    return take


@pytest.fixture
def plant(tried):
    """Gives builds more candidates, as planted.cpp describes, and a cache of their own."""
    if not hasattr(_core, "plant"):
        pytest.skip("needs the module that `make test` builds in tests/planted")
    yield lambda *candidates: _core.plant(json.dumps(candidates))
    _core.plant("[]")


@pytest.fixture
def drop_in(request, monkeypatch):
    """The drop-in takes a GPU if there is one, so the CPU's tests see none."""
    torch.compiler.reset()
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def asked(monkeypatch):
    """The options of each call of `cupola.compile`. It then tunes nothing."""
    calls, original = [], cupola.compile

    def record(*arguments, **options):
        calls.append(options)
        return original(*arguments, **options | {"optimization_level": 0, "verify": False})

    monkeypatch.setattr(cupola, "compile", record)
    return calls
