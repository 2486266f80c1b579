"""The five benchmarks: where they are published, and where the user's copies are."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from afield.data.names import name_key
from afield.errors import AfieldError
from afield.files import read_json_object, write_json
from afield.home import cache_folder, private_cache_folder


@dataclass(frozen=True)
class RemoteFile:
    """A published file."""

    name: str
    url: str
    md5: str | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class HubCopy:
    """A mirror in a Hugging Face data set: one named file, or else all its Parquet files."""

    repository: str
    revision: str
    file: str | None = None
    sha256: str | None = None


Origin = HubCopy | tuple[RemoteFile, ...]


@dataclass(frozen=True)
class Benchmark:
    """A benchmark as DomainBed uses it. `origins` are tried in order."""

    name: str
    description: str
    licence: str
    domains: tuple[str, ...]
    image_counts: tuple[int, ...]  # One for each edition.
    max_unpacked_gib: float
    origins: tuple[Origin, ...]
    duplicates: RemoteFile | None = None  # A list of the files to leave out.
    annotated: bool = False  # Whether COCO annotations give the domains and classes.


def _on_drive(name: str, identifier: str, md5: str) -> tuple[RemoteFile]:
    # `confirm` skips the page which says that a large file was not scanned for viruses.
    url = f"https://drive.usercontent.google.com/download?id={identifier}&export=download&confirm=t"
    return (RemoteFile(name, url, md5),)


def _below(url: str, md5_by_path: dict[str, str]) -> tuple[RemoteFile, ...]:
    return tuple(RemoteFile(Path(path).name, url + path, md5) for path, md5 in md5_by_path.items())


KNOWN = (
    Benchmark(
        name="pacs",
        description="PACS: 7 classes as paintings, cartoons, photos and sketches; 9,991 images",
        licence="Its authors state no licence. Ask them before any use beyond research.",
        domains=("art_painting", "cartoon", "photo", "sketch"),
        image_counts=(9_991,),
        max_unpacked_gib=2,
        origins=(
            HubCopy(
                "flwrlabs/pacs",
                "394113073258ead631f617d2e13bb377c0715c4b",
                "data/train-00000-of-00001.parquet",
                "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
            ),
            _on_drive(
                "PACS.zip", "1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "fd5db817f7cdafeef3bfd525aaf9b42e"
            ),
        ),
    ),
    Benchmark(
        name="vlcs",
        description="VLCS: 5 classes in four collections of photos; 10,729 images",
        licence="It has no licence as a whole. The terms of its four collections apply.",
        domains=("Caltech101", "LabelMe", "SUN09", "VOC2007"),
        image_counts=(10_729,),
        max_unpacked_gib=16,
        origins=(
            _on_drive(
                "VLCS.tar.gz",
                "1skwblH1_okBwxWxmRsp9_qi15hyPpxg8",
                "8870171eba660927d9668f4e515928e4",
            ),
            HubCopy("PTeterwak/DomainBed_OOP", "main", "all/VLCS.tar.gz"),
        ),
    ),
    Benchmark(
        name="officehome",
        description="Office-Home: 65 classes as art, clip art, products and photos; 15,588 images",
        licence="Fair use, for research only: https://www.hemanthdv.org/officeHomeDataset.html",
        domains=("Art", "Clipart", "Product", "Real World"),
        image_counts=(15_588,),
        max_unpacked_gib=8,
        # The original comes first: the mirror may lack the file names that DomainBed's split needs.
        origins=(
            _on_drive(
                "OfficeHome.zip",
                "1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC",
                "b1c14819770c4448fd5b6d931031c91c",
            ),
            HubCopy("flwrlabs/office-home", "d430d44779e929b335be368ab3456484e5de36bb"),
        ),
    ),
    Benchmark(
        name="terraincognita",
        description="Terra Incognita: 10 classes at four camera traps; about 24,500 images",
        licence="Community Data License Agreement, Permissive 1.0 (Caltech Camera Traps, on LILA).",
        domains=("location_100", "location_38", "location_43", "location_46"),
        image_counts=(24_788, 24_330),
        max_unpacked_gib=32,
        origins=(
            _below(
                "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/",
                {
                    "eccv_18_annotations.tar.gz": "66a1f481b44aa1edadf75c9cfbd27aba",
                    "eccv_18_all_images_sm.tar.gz": "8143c17aa2a12872b66f284ff211531f",
                },
            ),
        ),
        annotated=True,
    ),
    Benchmark(
        name="domainnet",
        description="DomainNet: 345 classes in six styles; 586,575 images",
        licence="Fair use, for non-commercial research and education: http://ai.bu.edu/M3SDA/",
        domains=("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
        image_counts=(586_575,),
        max_unpacked_gib=64,
        origins=(
            _below(
                "http://csr.bu.edu/ftp/visda/2019/multi-source/",
                {
                    "groundtruth/clipart.zip": "cd0d8f2d77a4e181449b78ed62bccf1e",
                    "infograph.zip": "720380b86f9e6ab4805bb38b6bd135f8",
                    "groundtruth/painting.zip": "1ae32cdb4f98fe7ab5eb0a351768abfd",
                    "quickdraw.zip": "bdc1b6f09f277da1a263389efe0c7a66",
                    "real.zip": "dcc47055e8935767784b7162e7c7cca6",
                    "sketch.zip": "658d8009644040ff7ce30bb2e820850f",
                },
            ),
        ),
        duplicates=RemoteFile(
            "domain_net_duplicates.txt",
            "https://raw.githubusercontent.com/facebookresearch/DomainBed/"
            "b93c22a1cfc3b2428398272c1a116c8de1f4139e/domainbed/misc/domain_net_duplicates.txt",
            sha256="a52b4ab70203f4f3df381077694dba3e33ff44c26407e1c5faca76919c702770",
        ),
    ),
)
BENCHMARKS = {benchmark.name: benchmark.description for benchmark in KNOWN}

# Inside a data folder: downloads under way, and whole domains about to be moved up from there.
WORK_FOLDER = ".afield-download"
READY_FOLDER = f"{WORK_FOLDER}/ready"


def find_benchmark(name: str) -> Benchmark | None:
    """The benchmark of this name, however it is spelt: Office-Home, office_home."""
    key = name_key(name).replace("-", "")
    return next((benchmark for benchmark in KNOWN if benchmark.name == key), None)


def remember_copy(benchmark: Benchmark, folder: Path) -> None:
    """Record where a benchmark is, so that its name can be used as DATA."""
    with suppress(OSError):  # Writing the note then names the cause.
        private_cache_folder("benchmarks")
    write_json(_note(benchmark), {"folder": str(folder.resolve())})


def downloaded_copy(benchmark: Benchmark) -> Path:
    """The folder that `afield download` last made of this benchmark."""
    fix = f"Run `afield download {benchmark.name} FOLDER`, or give the path of your copy."
    if not _note(benchmark).is_file():
        raise AfieldError(f"The benchmark {benchmark.name} has not been downloaded. {fix}")
    folder = Path(str(read_json_object(_note(benchmark)).get("folder")))
    if not folder.is_dir():
        raise AfieldError(f"The benchmark {benchmark.name} is no longer in {folder}. {fix}")
    return folder


def _note(benchmark: Benchmark) -> Path:
    return cache_folder() / "benchmarks" / f"{benchmark.name}.json"
