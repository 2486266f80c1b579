"""A model's files: in a local folder, on the Hugging Face Hub, or at its authors' URL."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from afield.data.transfer import fetch_file
from afield.errors import AfieldError, first_line
from afield.files import read_json_object
from afield.home import cache_folder
from afield.models.weight_files import Weights, read_weights

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Repository:
    """A local folder or a Hub repository. Cached files are used without network access."""

    def __init__(self, location: str) -> None:
        self.location = location

    def find(self, name: str) -> Path | None:
        """The local path of a file, or None when the repository has no such file."""
        if (folder := Path(self.location)).is_dir():
            return folder / name if (folder / name).is_file() else None
        try:
            if (cached := try_to_load_from_cache(self.location, name)) is not None:
                return Path(cached) if isinstance(cached, str) else None
            return Path(hf_hub_download(self.location, name))
        except Exception as error:  # The Hub's client passes on its HTTP library's errors.
            offline = isinstance(error, LocalEntryNotFoundError)
            if isinstance(error, EntryNotFoundError) and not offline:
                return None
            raise download_error(self.location, name, error, "--backbone FOLDER") from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return self._read(path, read_json_object) if path else None

    def read_weights(self) -> Weights:
        """All the tensors, whether they are in one file or in shards."""
        files = self.weight_files()
        return {key: t for path in files for key, t in self._read(path, read_weights).items()}

    def weight_files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            if path := self.find(name):
                return [path]
            if index := self.read_json(f"{name}.index.json"):
                shards = sorted(set(index.get("weight_map", {}).values()))
                return [self._shard(shard) for shard in shards]
        raise AfieldError(
            f"{self.location} holds no weights (no {' or '.join(_WEIGHT_FILES)}). "
            "Name a file with --weights."
        )

    def check_cached_weights(self) -> None:
        """Raise if the Hub's cache holds a damaged weights file. Nothing is downloaded."""
        for name in _WEIGHT_FILES:
            if isinstance(cached := try_to_load_from_cache(self.location, name), str):
                self._read(Path(cached), read_weights)

    def _shard(self, name: str) -> Path:
        if (path := self.find(Path(name).name)) is None:
            raise AfieldError(f"{self.location} lacks {name}, a part of its weights.")
        return path

    def _read(self, path: Path, read: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        try:
            return read(path)
        except AfieldError as error:
            if Path(self.location).is_dir():
                raise
            # The cache's file is a link. Were only that deleted, it would be made again.
            raise AfieldError(
                f"{error} If the download was cut short, delete {path.resolve()} and it will be "
                "downloaded again."
            ) from error


def download_error(
    repository: str, name: str, error: BaseException, offline_use: str
) -> AfieldError:
    """Why the Hub did not give the file `name`. `offline_use` is the flag that takes a copy."""
    causes = [error, error.__cause__]
    if any(isinstance(each, GatedRepoError) for each in causes):
        return AfieldError(
            f"'{repository}' is a gated model. Ask for access at https://huggingface.co/"
            f"{repository}, then log in with `hf auth login` or set HF_TOKEN."
        )
    if any(isinstance(each, RepositoryNotFoundError) for each in causes):
        return AfieldError(
            f"The Hugging Face Hub shows no model '{repository}', and there is no such folder. "
            "Check the name. If the model is private, log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return AfieldError(
            f"Cannot store {name} of '{repository}' in the Hugging Face cache: {error.strerror}. "
            "Make room there, or set HF_HOME to another folder."
        )
    cause = "no response" if isinstance(error, LocalEntryNotFoundError) else first_line(error)
    return AfieldError(
        f"Cannot download {name} of '{repository}' from the Hugging Face Hub ({cause}). Check the "
        f"name and the network, or run `hf download {repository} --local-dir FOLDER` on another "
        f"machine and pass {offline_use}."
    )


@dataclass(frozen=True)
class PublishedFile:
    """A weights file at a URL. `sha256` is the hash prefix in its name; T2T's have none."""

    url: str
    sha256: str | None = None

    def fetch(self) -> Path:
        """The verified file in the cache, downloaded if it is not there."""
        target = cache_folder() / "weights" / self.url.rpartition("/")[2]
        try:
            return fetch_file(self.url, target, sha256=self.sha256)
        except AfieldError as error:
            raise AfieldError(
                f"Could not download the pretrained weights. {error} Get {self.url} by other "
                "means and pass it as --weights FILE."
            ) from error


_T2T = "https://github.com/yitu-opensource/T2T-ViT/releases/download/main"
_IBN = "https://github.com/XingangPan/IBN-Net/releases/download/v1.0"

PUBLISHED = {
    "t2t_vit_t_14": PublishedFile(f"{_T2T}/81.7_T2T_ViTt_14.pth.tar"),
    "t2t_vit_14": PublishedFile(f"{_T2T}/81.5_T2T_ViT_14.pth.tar"),
    "resnet18_ibn_b": PublishedFile(f"{_IBN}/resnet18_ibn_b-bc2f3c11.pth", "bc2f3c11"),
    "resnet50_ibn_b": PublishedFile(f"{_IBN}/resnet50_ibn_b-9ca61e85.pth", "9ca61e85"),
    "alexnet": PublishedFile(
        "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth", "7be5be79"
    ),
    "deit_small_patch16_224.fb_in1k": PublishedFile(
        "https://dl.fbaipublicfiles.com/deit/deit_small_patch16_224-cd65a155.pth", "cd65a155"
    ),
}
