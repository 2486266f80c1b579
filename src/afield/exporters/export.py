"""`afield.export`: a model for programs that do not have afield."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, missing_extra
from afield.exporters.timm import FILE_NAMES, export_timm, timm_architecture
from afield.files import PathLike, atomic_path
from afield.inference.backends.torch import Classifier, load
from afield.inference.model_file import is_model_file
from afield.storage.run_folder import folder_kind

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """An exported file, and the largest difference found between its outputs and afield's.

    Attributes:
        same_label: For ONNX, the fraction of the `images` compared that got the same label.
    """

    path: str
    format: str
    difference: float
    same_label: float | None = None
    images: int | None = None
    precision: str = "float32"


def export(
    run: PathLike,
    output: PathLike | None = None,
    *,
    int8: bool = False,
    images: Any = None,
    timm: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Export]:
    """Write the whole model as ONNX, its backbone for timm, or both. Each is checked first.

    Args:
        output: The .onnx file. It is replaced if it exists.
        int8: Quantize the ONNX file, which makes it smaller and faster on a CPU.
        images: What to calibrate and check it on, as `predict` takes them. By default, the
            run's source images.
        timm: A folder for timm.create_model("local-dir:FOLDER", pretrained=True).
        overwrite: Replace an earlier backbone in that folder.
        options: `backbone` and `method` of `afield.load`.
    """
    if output is None and timm is None:
        raise AfieldError("Name what to write: --output model.onnx, or --timm FOLDER.")
    if (int8 and output is None) or (images is not None and not int8):
        raise AfieldError("--int8 needs --output model.onnx, and --images needs --int8.")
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
        written.append(_export_onnx(model, file, int8, images))
    if isinstance(folder, Path):
        if model.rule is not None:
            log.warning("The backbone for timm has no head, and so no decision rule.")
        written.append(Export(str(folder), "timm", export_timm(model, folder)))
    return written


def _export_onnx(model: Classifier, path: Path, int8: bool, images: Any) -> Export:
    """Write the file once it agrees with PyTorch."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting to ONNX", "onnx onnxscript onnxruntime", "onnx")
    from afield.exporters.agreement import check_float, check_int8
    from afield.exporters.onnx import require_exportable, to_onnx
    from afield.exporters.sample import sample_images
    from afield.inference.backends.onnx import OnnxClassifier

    require_exportable(model)
    sample = sample_images(model, images) if int8 else []
    content = to_onnx(model, int8, sample[::3])
    unseen = sample[1::3] + sample[2::3] or sample
    exported = OnnxClassifier(content)
    agreement = check_int8(exported, model, unseen) if int8 else check_float(exported, model)
    with atomic_path(path) as partial:
        partial.write_bytes(content)
    if int8 and model.rule is not None:
        log.warning(
            "The decision rule was chosen for the float32 model, so its bound may not hold in "
            "int8. Check the file with `afield evaluate`."
        )
    return Export(str(path), "onnx", *agreement, exported.precision)


def _require_free(folder: Path, overwrite: bool) -> None:
    """Refuse a folder whose model would be overwritten. Runs use the same file names as timm."""
    if folder_kind(folder) or is_model_file(folder / FILE_NAMES[1]):
        raise AfieldError(f"{folder} is a run, whose model would be lost. Choose another --timm.")
    if not overwrite and any((folder / name).exists() for name in FILE_NAMES):
        raise AfieldError(f"{folder} holds a model. Choose another --timm, or pass --overwrite.")
