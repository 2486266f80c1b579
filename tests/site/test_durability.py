"""No acknowledged label is lost, whatever happens to the process, the disk or the folders."""

import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import afield
from afield import AfieldError, Site

LABELLER = """
import sys, afield
site = afield.Site(sys.argv[1])
while paths := site.query(1, sys.argv[2]):
    site.label({paths[0]: "bar"})
    print(paths[0], flush=True)
"""


def start_labeller(site, purpose):
    command = [sys.executable, "-c", LABELLER, site.path, purpose]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@contextmanager
def full_disk(size):
    """No file can be written beyond this size."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def is_sound(site):
    with closing(sqlite3.connect(site.path / "site.sqlite")) as database:
        return database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.slow
def test_two_processes_that_are_killed_lose_no_acknowledged_label(site):
    acknowledged = []
    for process in [start_labeller(site, purpose) for purpose in ("fit", "test")]:
        acknowledged += [process.stdout.readline().strip() for _ in range(2)]
        process.kill()
        acknowledged += process.communicate()[0].splitlines()
    acknowledged = list(filter(None, acknowledged))
    assert len(set(acknowledged)) == len(acknowledged) >= 2
    assert set(acknowledged) <= set(site.labels()) and is_sound(site)


def test_a_process_killed_in_the_middle_of_writing_changes_nothing(site):
    site.label(given := dict.fromkeys(site.query(5), "bar"))
    program = """
import os, sys
from afield.storage.site_folder import SiteFolder
with SiteFolder(sys.argv[1]).transaction(write=True) as database:
    database.execute("PRAGMA cache_size = 1")
    database.execute("UPDATE labels SET label = zeroblob(100000)")
    os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", program, site.path], check=False)
    assert (site.path / "site.sqlite-journal").stat().st_size, "The write was under way."
    assert site.labels() == given and is_sound(site)


def test_writers_at_once_get_different_images_and_keep_every_label(site):
    def work(purpose):
        own, given = Site(site.path), {}
        for _ in range(8):
            own.label(new := dict.fromkeys(own.query(2, purpose), "box"))
            given |= new
        return given

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, ["fit", "fit", "calibration", "test"]))
    assert site.labels() == {x: y for each in found for x, y in each.items()}
    assert len(site.labels()) == 64


@pytest.mark.parametrize("size", [0, 20_000])
def test_a_full_disk_refuses_a_change_and_keeps_the_rest(site, size):
    paths = site.query(22)
    site.label(given := {path: Path(path).parent.name for path in paths[:20]})
    site.estimate()
    with full_disk(size):
        with pytest.raises(AfieldError, match=r"not saved.*free space"):
            site.label({paths[20]: "bar"})
        with pytest.raises(AfieldError, match="free space"):
            site.update()
    assert site.labels() == given and len(site.status()["versions"]) == 1 and is_sound(site)
    site.label({paths[20]: "bar"})
    assert site.update().version == 2


def test_the_site_and_its_images_can_be_moved(trained, original_site, tmp_path):
    shutil.copytree(original_site / "images", tmp_path / "a/images")
    run = shutil.copytree(trained.path, tmp_path / "run")
    site = Site.create(run, tmp_path / "a/images", tmp_path / "a/site", progress=False)
    site.label({path: Path(path).parent.name for path in site.query(20)})
    asked, model_id = site.query(1)[0], site.update(use=True).model_id
    shutil.rmtree(run)

    site = Site((tmp_path / "a").rename(tmp_path / "b #?%") / "site")  # Both together.
    assert all(Path(path).is_file() for path in [*site.labels(), *site.query(2)])
    site.relocate(tmp_path / "b #?%/images", progress=False)
    site = Site(site.path.rename(tmp_path / "alone"))  # The site alone.
    assert Path(site.query(1)[0]).is_file() and afield.load(site).model_id == model_id

    (flat := tmp_path / "flat").mkdir()  # The images alone, under new names.
    for number, file in enumerate(sorted((tmp_path / "b #?%").rglob("*.png"))):
        file.rename(flat / f"{file.parent.name}-{number}.png")
    site.label({asked: Path(asked).parent.name})
    assert site.update().labels == 21 and "site relocate" in site.status()["warnings"][0]
    with pytest.raises(AfieldError, match="site relocate"):
        site.query(1)
    assert site.relocate(flat, progress=False) == []
    assert all(Path(x).name.startswith(y) for x, y in site.labels().items())


def test_a_site_goes_on_without_deleted_images_once_it_is_told(trained, original_site, tmp_path):
    images = shutil.copytree(original_site / "images/dim", tmp_path / "images")
    site = Site.create(trained, images, tmp_path / "site", progress=False)
    site.label(given := {path: Path(path).parent.name for path in site.query(20, "test")})
    shutil.rmtree(images / "dot")
    for refused in (lambda: site.query(30), site.test):
        with pytest.raises(AfieldError, match="site relocate"):
            refused()
    assert len(site.relocate(images, progress=False)) == 50 and len(site.query(30)) == 30
    found, lost = site.test(progress=False), list(given.values()).count("dot")
    assert found.images == {"site": 20 - lost} and f"out {lost} test images" in found.warnings[-1]
    site.add(original_site / "images", progress=False)
    assert site.status()["warnings"] == [] and site.test(progress=False).images == {"site": 20}


def test_a_file_that_was_replaced_is_another_image(trained, original_site, tmp_path):
    images = shutil.copytree(original_site / "images/dim/bar", tmp_path / "images")
    site = Site.create(trained, images, tmp_path / "site", progress=False)
    (asked,) = site.query(1)
    other = next(path for path in images.iterdir() if str(path) != asked)
    for number, path in enumerate((asked, other)):
        shutil.copy(original_site / f"images/dim/dot/{number}.png", path)
    with pytest.raises(AfieldError, match="does not have"):
        site.label({asked: "dot"})
    assert len(rest := site.query(50)) == 48 and str(other) not in rest


def test_a_newer_or_damaged_site_is_refused(site):
    file = site.path / "site.sqlite"
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(AfieldError, match="newer afield"):
        afield.load(site.path)
    file.write_bytes(b"not a database" * 99)
    with pytest.raises(AfieldError, match=r"site\.sqlite is damaged"):
        Site(site.path)
