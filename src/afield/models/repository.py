"""A model's files, in a local folder or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from afield.errors import AfieldError, first_line
from afield.files import read_json_object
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
            raise AfieldError(
                f"Cannot download {name} of '{self.location}' from the Hugging Face Hub "
                f"({'no answer' if offline else first_line(error)}). Check the name and the "
                f"network, or run `hf download {self.location} --local-dir FOLDER` on another "
                "machine and pass --backbone FOLDER."
            ) from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return read_json_object(path) if path else None

    def read_weights(self) -> Weights:
        """All the tensors, whether they are in one file or in shards."""
        for name in _WEIGHT_FILES:
            if path := self.find(name):
                return read_weights(path)
            if index := self.read_json(f"{name}.index.json"):
                weights: Weights = {}
                for shard in sorted(set(index.get("weight_map", {}).values())):
                    if (path := self.find(Path(shard).name)) is None:
                        raise AfieldError(f"{self.location} lacks {shard}, a part of its weights.")
                    weights |= read_weights(path)
                return weights
        raise AfieldError(
            f"{self.location} holds no weights (no {' or '.join(_WEIGHT_FILES)}). "
            "Name a file with --weights."
        )
