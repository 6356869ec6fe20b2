"""A Ray of this program's own, which talks to no other machine. Import this before Ray."""

import argparse
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this means loopback only.


@contextmanager
def local_ray() -> Iterator[None]:
    import ray

    with tempfile.TemporaryDirectory() as home:
        # Even with reporting off, Ray asks the clouds' metadata servers where it is running,
        # unless it finds a cluster's configuration in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home)
        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        try:
            yield
        finally:
            ray.shutdown()


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("engine", type=Path, help="a file that build_engine.py wrote")
    return parser


def load(engine: Path) -> tuple[Any, int, int]:
    """The compiled module, how many workers should hold it, and the GPUs that each one needs."""
    import torch

    import cupola

    gpus = torch.cuda.device_count()
    try:
        return cupola.load(engine, "cuda" if gpus else "cpu"), max(gpus, 1), min(gpus, 1)
    except cupola.Error as error:
        sys.exit(f"error: {error}")
