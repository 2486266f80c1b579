"""Time and memory to catalogue a tree of DomainNet's size, and what a worker pays to use it.

    python benchmarks/list_files.py [--files 600000] [--folder DIR]

The files are empty, since cataloguing opens none. Each measurement runs in a fresh process.
Workers' memory is read from /proc, so that column needs Linux.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

from afield.data.catalogue import Catalogue
from afield.data.settings import DataSettings
from afield.data.sources import open_data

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


def unshared_megabytes() -> float:
    """Memory that this process has written to and shares with no other."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1e3


def work(catalogue: Catalogue, pipe: Connection) -> None:
    """Look up every image, as a loader's worker does in one epoch."""
    for index in range(len(catalogue)):
        catalogue.name(index)
    pipe.send(unshared_megabytes())


def worker_megabytes(catalogue: Catalogue, start_method: str) -> float:
    """The memory of a worker that has used the whole catalogue."""
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context(start_method)
    worker = context.Process(target=work, args=(catalogue, theirs))
    worker.start()
    worker.join()
    return ours.recv()


def measure(data: Path, with_workers: bool) -> str:
    """One line of the table."""
    start = time.perf_counter()
    catalogue = open_data(data, DataSettings())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    line = (
        f"{'folder' if data.is_dir() else 'CSV':8}{len(catalogue):9,}{seconds:9.1f}"
        f"{1e6 * seconds / len(catalogue):9.1f}{megabytes:9.0f}"
    )
    if with_workers:
        arrays = catalogue.rows, catalogue.keys.characters, catalogue.keys.offsets
        line += f"\n\nThe catalogue takes {sum(array.nbytes for array in arrays) / 1e6:.0f} MB."
        small = open_data(data.with_name("small"), DataSettings())
        for method in ("fork", "spawn"):
            extra = worker_megabytes(catalogue, method) - worker_megabytes(small, method)
            line += f"\nA worker started by {method} takes {extra:.1f} MB more than with 2 images."
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=600_000)
    parser.add_argument("--folder", help="where to make the temporary tree")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        root, small = Path(folder, "data"), Path(folder, "small")
        root.mkdir()
        small.mkdir()
        manifest = root / "manifest.csv"
        manifest.write_text("path,label,domain\n")
        add_files(small, small / "manifest.csv", range(2))
        print(f"{'data':8}{'files':>9}{'seconds':>9}{'µs/file':>9}{'peak MB':>9}")
        made = 0
        for count in (options.files // 4, options.files // 2, options.files):
            add_files(root, manifest, range(made, count))
            made = count
            for data in (manifest, root):
                with_workers = data == root and count == options.files and sys.platform == "linux"
                with ProcessPoolExecutor(1, spawn) as fresh:
                    print(fresh.submit(measure, data, with_workers).result(), flush=True)


if __name__ == "__main__":
    main()
