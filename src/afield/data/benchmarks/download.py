"""`afield download`: a benchmark, ready to train on."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from afield.data.benchmarks.arrange import arrange
from afield.data.benchmarks.registry import (
    BENCHMARKS,
    READY_FOLDER,
    WORK_FOLDER,
    Benchmark,
    HubCopy,
    Origin,
    RemoteFile,
    find_benchmark,
    remember_copy,
)
from afield.data.readers.walk import is_litter
from afield.data.transfer import checksum_fault, exclusive, fetch_file
from afield.errors import AfieldError, cannot_write, first_line, needing_extras, unknown_name
from afield.files import PathLike, read_text
from afield.home import cache_folder
from afield.seeds import derive_seed

logger = logging.getLogger(__name__)

_MAX_LIST_BYTES = 16 * 2**20


@needing_extras("This download")
def download(
    name: str, folder: PathLike, *, archive: PathLike | Sequence[PathLike] | None = None
) -> Path:
    """Put a benchmark into `folder` as `domain/class/image`. Its name then works as DATA.

    `archive` is one or more files that you have already, to use in place of a download.
    """
    benchmark = find_benchmark(name)
    if benchmark is None:
        raise unknown_name("benchmark", name, BENCHMARKS)
    root = Path(folder).expanduser()
    given = [archive] if isinstance(archive, str | os.PathLike) else archive or []
    files = [Path(file).expanduser() for file in given]
    print(f"Licence of {benchmark.name}: {benchmark.licence}", file=sys.stderr)
    try:
        for file in files:
            if not file.is_file():
                raise AfieldError(f"There is no file {file}. Give a zip, tar or Parquet file.")
        with exclusive(cache_folder() / "locks" / f"{derive_seed(str(root.resolve())):x}", root):
            _install(benchmark, files, root)
    except OSError as error:
        raise cannot_write(error.filename or root, error) from error
    remember_copy(benchmark, root)
    return root


def _install(benchmark: Benchmark, files: list[Path], root: Path) -> None:
    _move_into_place(root)
    is_new = not root.exists()
    if is_new or _is_free(root, files):
        work = root / WORK_FOLDER
        try:
            _prepare(benchmark, files, work).rename(root / READY_FOLDER)
        except BaseException:
            _remove_empty(work, root if is_new else work)
            raise
        _move_into_place(root)
    elif all(any(root.glob(f"{domain}/*/*")) for domain in benchmark.domains):
        logger.warning("%s has the domains of %s already and is kept.", root, benchmark.name)
    else:
        raise AfieldError(
            f"{root} holds other files. Name a new folder, such as {root / benchmark.name}."
        )


def _move_into_place(root: Path) -> None:
    """Finish a download that is ready, if there is one. Until then `root` is refused as data."""
    if (root / READY_FOLDER).is_dir():
        for domain in (root / READY_FOLDER).iterdir():
            domain.rename(root / domain.name)
        shutil.rmtree(root / WORK_FOLDER)


def _is_free(root: Path, files: list[Path]) -> bool:
    own = {file.resolve() for file in files}
    return all(is_litter(entry.name) or entry.resolve() in own for entry in root.iterdir())


def _remove_empty(work: Path, top: Path) -> None:
    """Remove what a failed download left behind, except files that can be resumed."""
    with suppress(OSError):
        if not any(path.is_file() and path.stat().st_size for path in work.rglob("*")):
            shutil.rmtree(work, ignore_errors=True)
            top.rmdir()


def _prepare(benchmark: Benchmark, files: list[Path], work: Path) -> Path:
    """The whole benchmark in a folder below `work`, from `files` or the first working origin."""
    lists = [file for file in files if benchmark.duplicates and file.suffix == ".txt"]
    left_out = _duplicates(benchmark, lists)
    if archives := [file for file in files if file not in lists]:
        unpacked = _unpack(benchmark, archives, left_out, work)
        _compare_checksums(benchmark, archives)
        return unpacked
    failures = []
    for number, origin in enumerate(benchmark.origins, 1):
        try:
            archives = fetch_origin(origin, work / f"{benchmark.name}-{number}")
            return _unpack(benchmark, archives, left_out, work)
        except AfieldError as error:
            failures.append(str(error))
            if number < len(benchmark.origins):
                logger.warning("%s Trying another source.", error)
    raise AfieldError(
        f"No source of {benchmark.name} works. {' '.join(failures)} "
        "Run the same command later to resume, or get the files by hand and pass --archive FILE."
    )


def _duplicates(benchmark: Benchmark, lists: list[Path]) -> set[str]:
    if benchmark.duplicates and not lists:
        try:
            lists = [fetch_remote(benchmark.duplicates, cache_folder() / "benchmarks")]
        except AfieldError as error:
            raise AfieldError(
                f"{error} It lists the duplicates that {benchmark.name} leaves out. "
                "If you have it, pass it as one more --archive."
            ) from error
    return {
        line.strip()
        for path in lists
        for line in read_text(path, _MAX_LIST_BYTES, None).splitlines()
    }


def _unpack(benchmark: Benchmark, archives: list[Path], left_out: set[str], work: Path) -> Path:
    staging = work / "unpacking"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        count = arrange(benchmark, archives, left_out, staging)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if count not in benchmark.image_counts:
        logger.warning(
            "This copy has %s images, and the published %s has %s. Scores may not be comparable.",
            f"{count:,}",
            benchmark.name,
            " or ".join(f"{number:,}" for number in benchmark.image_counts),
        )
    return staging


def _compare_checksums(benchmark: Benchmark, archives: list[Path]) -> None:
    """Warn of an archive that has a published file's name but not its content."""
    published = {
        file.name: file
        for origin in benchmark.origins
        if not isinstance(origin, HubCopy)
        for file in origin
    }
    for archive in archives:
        known = published.get(archive.name)
        if known and (fault := checksum_fault(archive, known.sha256, known.md5)):
            logger.warning("%s is not the published file: %s. It is used as it is.", archive, fault)


def fetch_origin(origin: Origin, folder: Path) -> list[Path]:
    """Download an origin's files into `folder`."""
    files = _hub_files(origin) if isinstance(origin, HubCopy) else origin
    return [fetch_remote(file, folder) for file in files]


def fetch_remote(file: RemoteFile, folder: Path) -> Path:
    """Download one published file into `folder`."""
    return fetch_file(file.url, folder / file.name, sha256=file.sha256, md5=file.md5)


def _hub_files(copy: HubCopy) -> tuple[RemoteFile, ...]:
    from huggingface_hub import hf_hub_url

    hashes = {copy.file: copy.sha256} if copy.file and copy.sha256 else _listed_hashes(copy)
    return tuple(
        RemoteFile(
            Path(path).name,
            hf_hub_url(copy.repository, path, repo_type="dataset", revision=copy.revision),
            sha256=sha256,
        )
        for path, sha256 in sorted(hashes.items())
    )


def _listed_hashes(copy: HubCopy) -> dict[str, str]:
    """The wanted files of a mirror, with the checksums that the Hub states for them."""
    from huggingface_hub import HfApi

    try:
        entries = list(
            HfApi(token=False).list_repo_tree(
                copy.repository,
                copy.file.rpartition("/")[0] if copy.file else None,
                recursive=True,
                revision=copy.revision,
                repo_type="dataset",
            )
        )
    except Exception as error:  # Its errors are those of whichever HTTP library it is built on.
        raise AfieldError(f"Cannot list {copy.repository}: {first_line(error)}.") from error
    hashes = {
        entry.path: stored.sha256
        for entry in entries
        if (entry.path == copy.file if copy.file else entry.path.endswith(".parquet"))
        and (stored := getattr(entry, "lfs", None))
    }
    if not hashes:
        raise AfieldError(f"{copy.repository} no longer has {copy.file or 'Parquet files'}.")
    return hashes
