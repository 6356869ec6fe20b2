"""Calibrators for quantising after training."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from cupola.torch_tensorrt._refusals import CALIBRATION_CACHE, refused

__all__ = ["CacheCalibrator", "CalibrationAlgo", "DataLoaderCalibrator"]

CacheCalibrator = refused("CacheCalibrator", CALIBRATION_CACHE)


class CalibrationAlgo(Enum):
    """Whichever is named, Cupola chooses each range by the error that it causes."""

    ENTROPY_CALIBRATION = auto()
    ENTROPY_CALIBRATION_2 = auto()
    LEGACY_CALIBRATION = auto()
    MINMAX_CALIBRATION = auto()


class DataLoaderCalibrator:
    """Gives its loader's batches to each build, and so neither reads nor writes a `cache_file`."""

    def __init__(
        self,
        dataloader: Iterable[Any],
        *,
        algo_type: CalibrationAlgo | None = None,
        cache_file: object = None,
        use_cache: bool = False,
        device: object = None,
    ) -> None:
        self.dataloader = dataloader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataloader)
