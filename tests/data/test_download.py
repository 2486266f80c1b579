import hashlib
import io
import json
import shutil
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest
import typer
from data.making import catalogue_of, encoded, grid, leftovers, make_tree, noise, write
from huggingface_hub import constants
from pyarrow import parquet
from typer.testing import CliRunner

from afield.cli.download import download as download_command
from afield.data.benchmarks import registry as benchmarks
from afield.data.benchmarks.download import download
from afield.data.benchmarks.registry import HubCopy, find_benchmark
from afield.data.readers import archives
from afield.errors import AfieldError

CLASSES = ["bird", "dog"]


def miniature(name):
    """Path -> content, as the benchmark should end up on disk."""
    return {path: encoded(noise(path)) for path in grid(find_benchmark(name).domains, CLASSES, 2)}


def below(top, files):
    return {f"{top}/{path}": content for path, content in files.items()}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return buffer.getvalue()


def tarred(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, target in links:
            link = tarfile.TarInfo(path)
            link.type, link.linkname = tarfile.SYMTYPE, str(target)
            archive.addfile(link)
        for path, content in files.items():
            info = tarfile.TarInfo(path)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def hub_table(files, named=True):
    rows = [
        {
            "image": {"bytes": content, "path": Path(path).name if named else None},
            "domain": path.split("/")[0],
            "label": CLASSES.index(path.split("/")[1]),
        }
        for path, content in files.items()
    ]
    features = {"label": {"names": CLASSES, "_type": "ClassLabel"}, "image": {"_type": "Image"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), buffer)
    return buffer.getvalue()


def on_disk(root):
    return {path: (root / path).read_bytes() for path in leftovers(root)}


@pytest.fixture
def publish(server, monkeypatch):
    """Point a benchmark's origins at the local server, which has only the given files."""
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def publish(name, files, hub_files=None):
        def local(file):
            md5 = hashlib.md5(files.get(file.name, b"")).hexdigest()
            return replace(file, url=f"{server.url}/{file.name}", md5=md5, sha256=None)

        def local_hub(copy):
            listing = []
            for path, content in (hub_files or {}).items():
                server.files[f"/datasets/{copy.repository}/resolve/{copy.revision}/{path}"] = (
                    content
                )
                lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": 1, "pointerSize": 1}
                listing.append({"type": "file", "path": path, "size": 1, "oid": "0", "lfs": lfs})
                copy = replace(copy, sha256=copy.sha256 and lfs["oid"])
            for folder in ("", "/all"):
                url = f"/api/datasets/{copy.repository}/tree/{copy.revision}{folder}"
                server.files[url] = json.dumps(listing).encode()
            return copy

        server.files |= {f"/{file}": content for file, content in files.items()}
        known = find_benchmark(name)
        origins = [
            local_hub(origin) if isinstance(origin, HubCopy) else tuple(map(local, origin))
            for origin in known.origins
        ]
        duplicates = known.duplicates and local(known.duplicates)
        monkeypatch.setattr(
            benchmarks, "KNOWN", (replace(known, origins=tuple(origins), duplicates=duplicates),)
        )

    return publish


PACS = miniature("pacs")
LITTER = {"__MACOSX/kfold/photo/dog/._00.png": b"x", "kfold/photo/dog/.DS_Store": b"x"}
PACS_ZIP = zipped(below("kfold", PACS) | LITTER)


def test_pacs_from_its_mirror(publish, tmp_path, caplog, capsys):
    publish("pacs", {}, {"data/train-00000-of-00001.parquet": hub_table(PACS)})
    assert on_disk(download("PACS", tmp_path / "pacs")) == PACS
    assert "state no licence" in capsys.readouterr().err
    assert "has 16 images, and the published pacs has 9,991" in caplog.text


def test_pacs_from_the_second_source(publish, tmp_path, caplog):
    publish("pacs", {"PACS.zip": PACS_ZIP})
    assert on_disk(download("pacs", tmp_path / "pacs")) == PACS
    assert "404 Not Found. Trying another source" in caplog.text


@pytest.mark.parametrize("quota_used_up", [False, True])
def test_vlcs(publish, tmp_path, quota_used_up):
    archive = tarred(below("VLCS", miniature("vlcs")))
    on_drive = b"<!DOCTYPE html><title>Quota exceeded</title>" if quota_used_up else archive
    publish("vlcs", {"VLCS.tar.gz": on_drive}, {"all/VLCS.tar.gz": archive, "all/other.gz": b"x"})
    assert on_disk(download("vlcs", tmp_path / "vlcs")) == miniature("vlcs")


def test_office_home(publish, tmp_path):
    files = miniature("officehome")
    archive = zipped(below("OfficeHomeDataset_10072016", files | {"ImageInfo.csv": b"x"}))
    publish("officehome", {"OfficeHome.zip": archive})
    assert on_disk(download("Office-Home", tmp_path / "home office")) == files


def test_office_home_from_shards_without_file_names(publish, tmp_path):
    files = miniature("officehome")
    items = [(path.replace("Real World", "RealWorld"), image) for path, image in files.items()]
    shards = {f"data/{i}.parquet": hub_table(dict(items[i::2]), named=False) for i in (0, 1)}
    publish("officehome", {}, shards)
    found = on_disk(download("officehome", tmp_path / "out"))
    assert len(found) == len(files)
    folders = [{image: Path(path).parent for path, image in f.items()} for f in (found, files)]
    assert folders[0] == folders[1]


def test_terra_incognita(publish, tmp_path):
    def annotations(shots):
        images = [{"id": n, "file_name": f"{n}.jpg", "location": place} for n, place, _ in shots]
        notes = [{"image_id": n, "category_id": kind} for n, _, kinds in shots for kind in kinds]
        names = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "car"}]
        return json.dumps({"images": images, "annotations": notes, "categories": names}).encode()

    files = {
        "train_annotations.json": annotations([("a", 38, [1, 1, 2]), ("b", "43", [1, 3])]),
        "trans_test_annotations.json": annotations([("c", 46, [2]), ("d", 100, [1])]),
        "cis_val_annotations.json": annotations([("e", 7, [1]), ("f", 38, [3])]),
    }
    images = {f"eccv_18_all_images_sm/{name}.jpg": encoded(noise(name)) for name in "abcdef"}
    published = {
        "eccv_18_annotations.tar.gz": tarred(below("eccv_18_annotation_files", files)),
        "eccv_18_all_images_sm.tar.gz": tarred(images),
    }
    publish("terraincognita", published)
    places = ["100/cat/d", "38/cat/a", "38/dog/a", "43/cat/b", "46/dog/c"]
    expected = {f"location_{place}.jpg": encoded(noise(place[-1])) for place in places}
    assert on_disk(download("terra_incognita", tmp_path / "terra")) == expected


def test_domain_net(publish, server, tmp_path):
    files = miniature("domainnet")
    published = {
        f"{domain}.zip": zipped({p: image for p, image in files.items() if p.startswith(domain)})
        for domain in find_benchmark("domainnet").domains
    }
    published["domain_net_duplicates.txt"] = b"real/dog/01.png\nreal/dog/absent.png\n"
    del files["real/dog/01.png"]
    publish("domainnet", published)
    assert on_disk(download("DomainNet", tmp_path / "fetched")) == files
    server.files.clear()
    own = [write(tmp_path / name, content) for name, content in published.items()]
    assert on_disk(download("domainnet", tmp_path / "own", archive=own)) == files


def test_the_hash_of_domain_nets_list(shared):
    content = (shared / "data" / "domainnet-duplicates.txt").read_bytes()
    assert hashlib.sha256(content).hexdigest() == find_benchmark("domainnet").duplicates.sha256


def test_the_command_with_an_archive_and_then_the_name_as_data(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AfieldError, match="Run `afield download pacs FOLDER`"):
        catalogue_of("pacs")
    app = typer.Typer()
    app.command()(download_command)
    write(tmp_path / "mine.bin", PACS_ZIP)
    for _ in range(2):
        result = CliRunner().invoke(app, ["pacs", "out", "--archive", "mine.bin", "--json"])
        assert json.loads(result.stdout) == {"name": "pacs", "folder": "out"}
        assert on_disk(tmp_path / "out") == PACS
    monkeypatch.chdir(make_tree(tmp_path / "elsewhere", ["pacs/cat/a.png"]))
    assert (len(catalogue_of("pacs")), len(catalogue_of("Pacs_"))) == (1, 16)
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(AfieldError, match="no longer in"):
        catalogue_of("Pacs_")


def test_an_interrupted_download_leaves_no_data_and_resumes(publish, server, tmp_path):
    publish("pacs", {"PACS.zip": PACS_ZIP})
    server.faults = [404, "cut", 403]
    with pytest.raises(AfieldError, match=r"No source of pacs works.*--archive FILE"):
        download("pacs", tmp_path / "pacs")
    with pytest.raises(AfieldError, match="not finished"):
        catalogue_of(tmp_path / "pacs")
    assert on_disk(download("pacs", tmp_path / "pacs")) == PACS
    assert server.requests[-1] == ("/PACS.zip", f"bytes={len(PACS_ZIP) // 2}-")


@pytest.mark.parametrize("step", ["write_bytes", "rename"])
def test_an_interrupted_unpacking_leaves_no_data_and_resumes(publish, tmp_path, monkeypatch, step):
    publish("pacs", {"PACS.zip": PACS_ZIP})
    original, calls = getattr(Path, step), []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(Path, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        download("pacs", tmp_path / "pacs")
    with pytest.raises(AfieldError, match="not finished"):
        catalogue_of(tmp_path / "pacs")
    assert on_disk(download("pacs", tmp_path / "pacs")) == PACS


BAD = {
    "web page": b"<html><body>Sign in</body></html>",
    "whole zip, tar": b"neither zip nor tar" * 100,
    "Cannot unpack .*zip": PACS_ZIP[:-200],
    "Cannot unpack .*end-of-stream": tarred(PACS)[:-4],
    "CRC": PACS_ZIP[:100] + b"!" + PACS_ZIP[101:],
    "outside the folder": zipped(PACS | {"photo/dog/../../../../escaped.png": b"x"}),
    "escaped.*outside": tarred(PACS | {"photo/dog/..\\..\\..\\..\\escaped.png": b"x"}),
    "no labelled images of sketch": zipped(dict(list(PACS.items())[:12])),
    "lacks the columns": hub_table({}),
}


@pytest.mark.parametrize(("message", "content"), BAD.items(), ids=BAD)
def test_a_bad_archive_leaves_nothing(server, tmp_path, message, content):
    archive = write(tmp_path / "place/archive", content)
    with pytest.raises(AfieldError, match=message):
        download("pacs", tmp_path / "place/out", archive=archive)
    assert list((tmp_path / "place").iterdir()) == [archive]


def test_links_in_an_archive_are_not_made(server, tmp_path):
    (tmp_path / "outside").mkdir()
    archive = write(tmp_path / "a.tgz", tarred(PACS, [("photo/dog", tmp_path / "outside")]))
    assert on_disk(download("pacs", tmp_path / "out", archive=archive)) == PACS
    assert leftovers(tmp_path / "outside") == []


@pytest.mark.parametrize("pack", [zipped, tarred, hub_table])
@pytest.mark.parametrize("limit", ["MAX_MEMBER_BYTES", "MAX_MEMBERS", "total"])
def test_unpacking_has_limits(server, tmp_path, monkeypatch, pack, limit):
    if limit == "total":
        small = replace(find_benchmark("pacs"), max_unpacked_gib=1e-6)
        monkeypatch.setattr(benchmarks, "KNOWN", (small,))
    else:
        monkeypatch.setattr(archives, limit, 10)
    with pytest.raises(AfieldError, match="more than the limit"):
        download("pacs", tmp_path / "out", archive=write(tmp_path / "archive", pack(PACS)))
    assert not (tmp_path / "out").exists()


def test_wrong_calls(server, tmp_path):
    with pytest.raises(AfieldError, match="Did you mean 'pacs'"):
        download("pax", tmp_path / "out")
    with pytest.raises(AfieldError, match="There is no file"):
        download("pacs", tmp_path / "out", archive=tmp_path / "absent.zip")
    write(tmp_path / "used/thesis.tex", "mine")
    with pytest.raises(AfieldError, match="holds other files"):
        download("pacs", tmp_path / "used")
    with pytest.raises(AfieldError, match="Cannot write"):
        download("pacs", tmp_path / "used/thesis.tex")
    assert on_disk(tmp_path / "used") == {"thesis.tex": b"mine"}
