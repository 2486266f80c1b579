"""Finding the model file that RUN stands for."""

from pathlib import Path

from afield.errors import AfieldError
from afield.files import PathLike
from afield.storage.run_folder import FINAL_NAME, MODEL_NAME, RunFolder, folder_kind
from afield.storage.site_folder import current_model

ONNX_NAME = "model.onnx"


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def model_name(path: Path | None) -> str:
    """What a report calls the model in this file: its run's folder, or else the file."""
    if path is None:
        return "the model"
    folder = path.resolve().parent
    if path.name not in (MODEL_NAME, ONNX_NAME) or not RunFolder(folder).is_finished:
        return path.name
    name = f"{folder.parent.name}/{folder.name}" if folder.name == FINAL_NAME else folder.name
    return f"{name}/{path.name}" if is_onnx(path) else name


def find_model_file(location: PathLike) -> Path:
    """The safetensors or ONNX file that is, or that is in, `location`."""
    location = Path(location).expanduser()
    if (path := current_model(location)) is not None:
        return path
    path = location / MODEL_NAME if location.is_dir() else location
    if path.is_file() or is_onnx(path):
        return path
    kind, folder = folder_kind(location), RunFolder(location)
    # In an unfinished run, it would be an export of the run that was there before.
    if (location / ONNX_NAME).is_file() and (folder.is_finished or not folder.config.exists()):
        return location / ONNX_NAME
    if kind == "cross-validation":
        if not (location / FINAL_NAME).exists():
            raise AfieldError(
                f"{location} has no final model. Give its command again, without --no-final."
            )
        return find_model_file(location / FINAL_NAME)
    if kind == "sweep":
        raise AfieldError(
            f"{location} is a sweep. Name one of its runs: `afield report --json` says which "
            "were chosen."
        )
    if folder.summary.is_file():
        raise AfieldError(f"{location} is finished, but its {MODEL_NAME} was not kept.")
    if kind == "run":
        raise AfieldError(
            f"{location} has no {MODEL_NAME}. If the run has not finished, give its train command "
            "again to resume it."
        )
    raise AfieldError(f"There is no model at {location}. Name a run folder or its {MODEL_NAME}.")
