"""Fetching the files of one of a benchmark's origins."""

from pathlib import Path

from afield.data.benchmarks.registry import HubCopy, Origin, RemoteFile
from afield.data.transfer import fetch_file
from afield.errors import AfieldError, first_line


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
