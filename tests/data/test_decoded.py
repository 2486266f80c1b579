import errno
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support import model_bytes, train_tiny

from afield.data.images.preprocess import Preprocessing
from afield.data.loading import reader as decoded


@pytest.fixture
def all_slow(monkeypatch):
    monkeypatch.setattr(decoded, "_SLOW_SECONDS", 0)


def picture(index):
    return Image.fromarray(np.random.default_rng(index).integers(0, 256, (5, 8, 3), np.uint8))


def decodings(cache, threads=1):
    counts = Counter()

    def read(index):
        return cache.read(index, lambda: counts.update([index]) or picture(index))

    for _ in range(3):
        with ThreadPoolExecutor(threads) as pool:
            assert list(pool.map(read, range(20))) == list(map(picture, range(20)))
    return sorted(counts.values())


@pytest.mark.parametrize("threads", [1, 4])
def test_images_are_kept_whole_while_there_is_room(threads, all_slow):
    assert decodings(decoded.DecodedImages(7 * 120 + 50), threads) == [1] * 7 + [3] * 13


def test_images_that_decode_quickly_are_not_kept(monkeypatch):
    monkeypatch.setattr(decoded, "_SLOW_SECONDS", 60)
    assert decodings(decoded.DecodedImages(10**6)) == [3] * 20


def test_a_full_disk_costs_only_time(all_slow, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert decodings(decoded.DecodedImages(10**6)) == [3] * 20


def test_the_cache_changes_no_weight(all_slow, shapes, tmp_path, monkeypatch):
    reads, read = Counter(), Preprocessing.read

    def counted(*arguments):
        reads[size] += 1
        return read(*arguments)

    monkeypatch.setattr(Preprocessing, "read", counted)
    models = set()
    for size in (0, 1):
        run = train_tiny(shapes, tmp_path / str(size), steps=18, set={"data.cache_gb": size})
        models.add(model_bytes(run))
    assert len(models) == 1 and reads[1] < reads[0] / 2
