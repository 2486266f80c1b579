"""`afield report` on sweeps of made-up records, 17 validations a run.

python benchmarks/report_runs.py
"""

import json
import random
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from afield.studies.index import RunSlot, SweepIndex, run_folder

DOMAINS, SEEDS, CANDIDATES = ["a", "b", "c", "d"], 5, 20


def write_sweep(folder, rows):
    cells = product(range(rows), DOMAINS, range(SEEDS), range(CANDIDATES))
    places = [RunSlot(str(i), "data", f"row {row}", *rest) for i, (row, *rest) in enumerate(cells)]
    SweepIndex(places, {"data": DOMAINS}).write(folder)
    for place in places:
        records = [
            {
                "step": 300 * number,
                "validation_accuracy": random.random(),
                "holdout_accuracy": {place.column: random.random()},
                "reserved_accuracy": {place.column: random.random()},
            }
            for number in range(17)
        ]
        about = {"selected_step": 0, "averaging": "none", "backbone": "none", "pretraining": "none"}
        run = run_folder(folder, place.run)
        run.path.mkdir(parents=True)
        run.config.write_text("{}")
        run.summary.write_text(json.dumps(records[0] | about))
        run.results.write_text("".join(json.dumps(record) + "\n" for record in records))
    return len(places)


if __name__ == "__main__":
    for rows in (5, 25):
        with TemporaryDirectory() as folder:
            runs, began = write_sweep(Path(folder), rows), time.perf_counter()
            command = [sys.executable, "-m", "afield", "report", folder, "--json"]
            cells = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            assert all(cell["runs"] == SEEDS for cell in cells)
            print(f"{runs:,} runs: {time.perf_counter() - began:.1f} s")
