"""`afield.export`: a model for programs that do not have afield."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, missing_extra
from afield.exporters.timm import FILE_NAMES, export_timm, timm_architecture
from afield.files import PathLike
from afield.inference.backends.torch import Classifier, load
from afield.inference.model_file import is_model_file
from afield.storage.outputs import OutputFile, OutputFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """An exported file, and the largest difference found between its outputs and afield's.

    Attributes:
        same_label: For ONNX, the fraction of the `images` compared that got the same label.
        model_id: A float32 file has its run's id, and an int8 file its own.
    """

    path: str
    format: str
    difference: float
    same_label: float | None = None
    images: int | None = None
    precision: str = "float32"
    model_id: str | None = None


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
        output: The .onnx file.
        int8: Quantize the ONNX file, which makes it smaller and faster on a CPU.
        images: What to calibrate and check it on, as `predict` takes them. By default, the
            run's source images.
        timm: A folder for timm.create_model("local-dir:FOLDER", pretrained=True).
        overwrite: Replace a file that was edited, or that `export` did not write.
        options: `backbone` and `method` of `afield.load`.
    """
    if output is None and timm is None:
        raise AfieldError("Name what to write: --output model.onnx, or --timm FOLDER.")
    if (int8 and output is None) or (images is not None and not int8):
        raise AfieldError("--int8 needs --output model.onnx, and --images needs --int8.")
    if output is not None and Path(output).suffix.lower() != ".onnx":
        raise AfieldError(f"--output must be a file that ends in .onnx, not {output}.")
    if timm is not None and is_model_file(Path(timm, FILE_NAMES[1]).expanduser()):
        raise AfieldError(f"{timm} is a run, whose model would be lost. Choose another --timm.")
    how: dict[str, Any] = {"inputs": [run], "overwrite": overwrite}
    file = None if output is None else OutputFile(output, "an export", **how)
    folder = None if timm is None else OutputFolder(timm, "backbone", FILE_NAMES, **how)
    options["device"] = "cpu"
    model, written = load(run, **options), []
    if int8 and model.module.backbone.spec.coreset:
        raise AfieldError(
            "An anomaly detector, adapted or not, cannot be exported in int8, whose rounding "
            "would count as novelty. Export it without --int8."
        )
    if folder:
        timm_architecture(model.module.backbone.spec)  # Refuse before anything is written.
    if file:
        written.append(_export_onnx(model, file, int8, images))
    if folder:
        if model.rule is not None:
            log.warning("The backbone for timm has no head, and so no decision rule.")
        difference = export_timm(model, folder)
        written.append(Export(str(folder.path), "timm", difference, model_id=model.model_id))
    return written


def _export_onnx(model: Classifier, file: OutputFile, int8: bool, images: Any) -> Export:
    """Write the file once it agrees with PyTorch."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting to ONNX", "onnx onnxscript onnxruntime", "onnx")
    from afield.exporters.agreement import check_float, check_int8, sample_images
    from afield.exporters.onnx import require_exportable, to_onnx
    from afield.inference.backends.onnx import OnnxClassifier

    require_exportable(model)
    sample = sample_images(model, images) if int8 else []
    parent = model.model_id
    if int8 and model.rule is not None:
        log.warning(
            "The int8 file has no decision rule, because a guarantee that was measured in float32 "
            f"does not hold in int8. Give it one with `afield calibrate {file.path} DATA`."
        )
        model = model.derive(rule=None, seen=model.metadata.seen.without("calibration"))
    content = to_onnx(model, int8, sample[::3], parent)
    unseen = sample[1::3] + sample[2::3] or sample
    exported = OnnxClassifier(content)
    agreement = check_int8(exported, model, unseen) if int8 else check_float(exported, model)
    file.write(content)
    return Export(str(file.path), "onnx", *agreement, exported.precision, exported.model_id)
