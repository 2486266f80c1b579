"""Time and memory to catalogue a tree of DomainNet's size.

    python benchmarks/list_files.py [--files 600000] [--folder DIR]

The files are empty, since cataloguing opens none. Each measurement runs in a fresh process.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from afield.data.open import open_data
from afield.data.settings import DataSettings

DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
CLASSES = 345


def add_files(root: Path, manifest: Path, numbers: range) -> None:
    """Create the numbered files, and list them in the manifest."""
    with manifest.open("a") as rows:
        for number in numbers:
            domain, label = DOMAINS[number % 6], f"class_{number // 6 % CLASSES:03d}"
            path = f"{domain}/{label}/{domain}_{number:09d}.jpg"
            if number < 6 * CLASSES:
                (root / domain / label).mkdir(parents=True)
            (root / path).open("w").close()
            rows.write(f"{path},{label},{domain}\n")


def measure(data: Path) -> str:
    """One line of the table."""
    start = time.perf_counter()
    catalogue = open_data(data, DataSettings())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    return (
        f"{'folder' if data.is_dir() else 'CSV':8}{len(catalogue):9,}{seconds:9.1f}"
        f"{1e6 * seconds / len(catalogue):9.1f}{megabytes:9.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=600_000)
    parser.add_argument("--folder", help="where to make the temporary tree")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        root = Path(folder, "data")
        root.mkdir()
        manifest = root / "manifest.csv"
        manifest.write_text("path,label,domain\n")
        print(f"{'data':8}{'files':>9}{'seconds':>9}{'µs/file':>9}{'peak MB':>9}")
        made = 0
        for count in (options.files // 4, options.files // 2, options.files):
            add_files(root, manifest, range(made, count))
            made = count
            for data in (manifest, root):
                with ProcessPoolExecutor(1, spawn) as fresh:
                    print(fresh.submit(measure, data).result(), flush=True)


if __name__ == "__main__":
    main()
