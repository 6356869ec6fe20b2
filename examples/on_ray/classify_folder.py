"""Classifies every image under a folder with Ray Data, and prints a CSV row for each."""

import csv
import os
import sys
from pathlib import Path
from typing import Any

import cluster

# isort: split
import numpy as np
import ray.data
from PIL import Image

from images import MOST_IMAGES, SIDE, classify, decode

Columns = dict[str, Any]


def read(row: Columns, paths: list[Path]) -> Columns:
    """An image that cannot be read keeps its row, with the cause."""
    try:
        return row | {"pixels": decode(paths[row["id"]]), "error": ""}
    except ValueError as error:
        return row | {"pixels": np.zeros((SIDE, SIDE, 3), np.uint8), "error": str(error)}


class Classifier:
    """Ray pickles the compiled module to each worker, and again to one that replaces a dead one."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, batch: Columns) -> Columns:
        results = classify(self.model, batch.pop("pixels"))
        return batch | {key: [result[key] for result in results] for key in results[0]}


def main() -> None:
    parser = cluster.parser_for(__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    suffixes = Image.registered_extensions()
    found = arguments.folder.absolute().rglob("*")
    paths = sorted(p for p in found if p.suffix.lower() in suffixes and not p.is_dir())
    if not paths:
        sys.exit(f"error: there are no images under {arguments.folder}")
    model, workers, gpus = cluster.load(arguments.engine)

    # Ray reports its progress on standard output, so the table keeps that stream for itself.
    stream = os.fdopen(os.dup(1), "w", buffering=1, errors="surrogateescape", newline="")
    os.dup2(2, 1)
    table = csv.writer(stream, lineterminator="\n")
    with cluster.local_ray():
        rows = (
            ray.data.range(len(paths), override_num_blocks=-(-len(paths) // MOST_IMAGES))
            .map(read, fn_args=[paths])
            .map_batches(
                Classifier,
                fn_constructor_args=[model],
                batch_size=MOST_IMAGES,
                compute=ray.data.ActorPoolStrategy(size=workers),
                num_cpus=0,
                num_gpus=gpus,
            )
        )
        table.writerow(["path", "class", "probability", "error"])
        for row in rows.iter_rows():
            result = ("", "") if row["error"] else (row["class"], row["probability"])
            table.writerow([paths[row["id"]], *result, row["error"]])


if __name__ == "__main__":
    main()
