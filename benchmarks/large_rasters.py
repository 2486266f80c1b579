"""Peak memory and CPU time of `check` and `predict` on images of 30,000 × 30,000 pixels.

    python benchmarks/large_rasters.py RUN PICTURE FOLDER

RUN is a tiled model. PICTURE is repeated to make a pyramid of JPEG tiles and an uncompressed TIFF
of one strip, in FOLDER. The first `predict` is killed half-way, to show what the cache keeps.
"""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import tifffile

import afield
from afield.data.images.tiles import count_tiles

SIDE, TILE = 30_000, 256


def write(picture, pyramid, flat):
    def block(pixels, top, left, height, width):
        rows, columns = np.arange(top, top + height), np.arange(left, left + width)
        return pixels[rows % pixels.shape[0]].take(columns % pixels.shape[1], axis=1)

    with tifffile.TiffWriter(pyramid, bigtiff=True) as tiff:
        for factor in (1, 4, 16):
            pixels, side = np.asarray(picture.reduce(factor)), SIDE // factor
            starts = range(0, side, TILE)
            bands = (block(pixels, y, 0, TILE, len(starts) * TILE) for y in starts)
            tiff.write(
                (band[:, x : x + TILE].copy() for band in bands for x in starts),
                shape=(side, side, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="jpeg",
                resolution=(2e4 / factor,) * 2,
                resolutionunit="CENTIMETER",
                **({"subifds": 2} if factor == 1 else {"subfiletype": 1}),
            )
    pixels = np.asarray(picture)
    bands = (block(pixels, y, 0, 200, SIDE).tobytes() for y in range(0, SIDE, 200))
    tifffile.imwrite(flat, shape=(SIDE, SIDE, 3), dtype=np.uint8, bigtiff=True)
    with tifffile.TiffFile(flat) as tiff, flat.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[0])
        file.writelines(bands)


def cached(home):
    with suppress(sqlite3.Error):
        for path in home.glob("features-*.sqlite"):
            with closing(sqlite3.connect(path)) as database:
                return database.execute("SELECT count(*) FROM features").fetchone()[0]
    return 0


def measure(title, home, *arguments, stop_at=None):
    command = [sys.executable, "-m", "afield", *map(str, arguments)]
    before, environment = cached(home), os.environ | {"AFIELD_HOME": str(home)}
    process = subprocess.Popen(command, env=environment)
    while stop_at and cached(home) < stop_at:
        time.sleep(1)
    if stop_at:
        process.kill()
    usage = os.wait4(process.pid, 0)[2]
    print(
        f"{title}: {usage.ru_maxrss / 2**20:.2f} GiB, {usage.ru_utime + usage.ru_stime:.0f} CPU "
        f"seconds, {cached(home) - before:,} tiles computed",
        flush=True,
    )


def main():
    run, picture, folder = map(Path, sys.argv[1:])
    pyramid, flat = folder / "data/a/pyramid.tif", folder / "data/b/flat.tif"
    if not flat.exists():
        for path in (pyramid, flat):
            path.parent.mkdir(parents=True, exist_ok=True)
        write(afield.read_image(picture), pyramid, flat)
    tiles, home = count_tiles(pyramid, afield.load(run).metadata.pooling.tiling), folder / "home"
    print(f"{tiles:,} tiles each", flush=True)
    measure("check", home, "check", folder / "data")
    measure("predict, killed", home, "predict", run, pyramid, stop_at=tiles // 3)
    measure("predict, resumed", home, "predict", run, pyramid)
    measure("predict, flat", home, "predict", run, flat)


if __name__ == "__main__":
    main()
