"""The results file, into which every run merges its measurements.

{"environment": {"device": ..., "versions": ...},
 "workloads": {"resnet50": {"tolerance": ..., "contenders": {"eager": {"time_us": ...}}}}}

A contender that failed has the record `{"failure": reason}`. An `error` of null is not finite.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def show(record: Record, path: Path | None) -> None:
    """Prints a single measurement, and writes it to `path` if there is one."""
    text = json.dumps(record, indent=2)
    print(text)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


class Results:
    """The contents of `path`, rewritten there after each measurement. With no path, in memory."""

    path: Path | None
    environment: Record
    workloads: dict[str, Record]

    def __init__(self, path: Path | None = None) -> None:
        self._read(path)

    def describe(self, workload: str, description: Record, environment: Record) -> None:
        """Times from two devices do not compare: a second device gets a file beside the first."""
        device = environment["device"]
        if self.path and self.environment.get("device", device) != device:
            suffix = re.sub(r"\W+", "-", device.lower()).strip("-")
            other = self.path.with_stem(f"{self.path.stem}.{suffix}")
            print(f"{self.path} is for {self.environment['device']}, so writing {other}")
            self._read(other)
        self.environment = environment
        self._entry(workload).update(description)

    def add(self, workload: str, contender: str, record: Record) -> None:
        self._entry(workload)["contenders"][contender] = tidy(record)
        self._write()

    def measured(self, workload: str) -> dict[str, Record]:
        """The records of the contenders that ran to the end."""
        contenders = self.workloads.get(workload, {}).get("contenders", {})
        return {name: record for name, record in contenders.items() if "failure" not in record}

    def _entry(self, workload: str) -> Record:
        return self.workloads.setdefault(workload, {"contenders": {}})

    def _read(self, path: Path | None) -> None:
        contents = json.loads(path.read_text()) if path and path.exists() else {}
        self.path = path
        self.environment = contents.get("environment", {})
        self.workloads = contents.get("workloads", {})

    def _write(self) -> None:
        if self.path is None:
            return
        contents = {"environment": self.environment, "workloads": self.workloads}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f"{self.path.name}.tmp")
        draft.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")
        draft.replace(self.path)


def tidy(value: object) -> object:
    """Five significant digits keep diffs readable; JSON has no infinity."""
    if isinstance(value, dict):
        return {key: tidy(each) for key, each in value.items()}
    if isinstance(value, list):
        return [tidy(each) for each in value]
    if not isinstance(value, float):
        return value
    return float(f"{value:.5g}") if math.isfinite(value) else None
