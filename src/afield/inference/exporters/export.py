"""`afield.export`: a model for programs that do not have afield."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afield.errors import AfieldError
from afield.files import PathLike
from afield.inference.classifier import load
from afield.inference.exporters.onnx import export_onnx
from afield.inference.exporters.timm import FILE_NAMES, export_timm, timm_architecture
from afield.inference.model_file import is_model_file
from afield.run_folder import folder_kind


@dataclass(frozen=True)
class Export:
    """An exported file, and the largest difference found between its outputs and afield's."""

    path: str
    format: str
    difference: float


def export(
    run: PathLike,
    output: PathLike | None = None,
    *,
    timm: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Export]:
    """Write the whole model as ONNX, its backbone for timm, or both. Each is checked first.

    Args:
        output: The .onnx file. It is replaced if it exists.
        timm: A folder for timm.create_model("local-dir:FOLDER", pretrained=True).
        overwrite: Replace an earlier backbone in that folder.
        options: `backbone` and `method` of `afield.load`.
    """
    if output is None and timm is None:
        raise AfieldError("Name what to write: --output model.onnx, or --timm FOLDER.")
    file, folder = (each and Path(each).expanduser() for each in (output, timm))
    if isinstance(file, Path) and (file.suffix.lower() != ".onnx" or file.is_dir()):
        raise AfieldError(f"--output must be a file that ends in .onnx, not {file}.")
    if isinstance(folder, Path):
        _require_free(folder, overwrite)
    options["device"] = "cpu"
    model, written = load(run, **options), []
    if isinstance(folder, Path):
        timm_architecture(model.module.backbone.spec)  # Refuse before anything is written.
    if isinstance(file, Path):
        written.append(Export(str(file), "onnx", export_onnx(model, file)))
    if isinstance(folder, Path):
        written.append(Export(str(folder), "timm", export_timm(model, folder)))
    return written


def _require_free(folder: Path, overwrite: bool) -> None:
    """Refuse a folder whose model would be overwritten. Runs use the same file names as timm."""
    if folder_kind(folder) or is_model_file(folder / FILE_NAMES[1]):
        raise AfieldError(f"{folder} is a run, whose model would be lost. Choose another --timm.")
    if not overwrite and any((folder / name).exists() for name in FILE_NAMES):
        raise AfieldError(f"{folder} holds a model. Choose another --timm, or pass --overwrite.")
