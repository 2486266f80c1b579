"""`afield.export`: a model for programs that do not have afield. An ONNX file needs no torch."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.errors import AfieldError, needing_extras
from afield.exporters import int8_checks
from afield.exporters.agreement import check_float
from afield.exporters.description import describe, description_path
from afield.exporters.fixed_size import to_fixed_size
from afield.exporters.int8_checks import ClassAgreement
from afield.exporters.int8_images import int8_images
from afield.exporters.opencv import check_opencv
from afield.files import PathLike
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.open import load
from afield.progress import Progress
from afield.storage.outputs import OutputFile, OutputFolder

if TYPE_CHECKING:
    from afield.inference.backends.torch import Classifier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """An exported file, and the largest difference found between its outputs and afield's.

    Attributes:
        same_label: For ONNX, the fraction of the `images` compared that got the same label.
        model_id: A float32 file has its run's id, and an int8 file its own.
        description: For ONNX, the JSON file with the classes and the preprocessing.
        by_class: For int8, the labels that changed, by place and class.
        speedup: For int8, float32's time for an image over its own, on one thread of this CPU.
        opencv: The version of OpenCV that a fixed-size file was checked in, if it is installed.
    """

    path: str
    format: str
    difference: float
    same_label: float | None = None
    images: int | None = None
    precision: str = "float32"
    model_id: str | None = None
    description: str | None = None
    by_class: list[ClassAgreement] | None = None
    speedup: float | None = None
    opencv: str | None = None


@needing_extras("Exporting a run")
def export(
    run: PathLike,
    output: PathLike | None = None,
    *,
    int8: bool = False,
    images: Any = None,
    force: bool = False,
    fixed_size: bool = False,
    timm: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> list[Export]:
    """Write the whole model as ONNX, its backbone for timm, or both. Each is checked first.

    Args:
        run: A run or a site; or, without `int8` and `timm`, an ONNX file.
        output: The .onnx file. Its classes and preprocessing go in FILE.onnx.json.
        int8: Quantize the ONNX file, if that makes it faster and keeps each class's labels.
        images: What to calibrate and check it on, as `predict` takes them. By default, the images
            of the run's site, or else of its sources and held-out domains.
        force: Write an int8 file that fails those checks, with a warning.
        fixed_size: Write a graph for one image of the model's size, which OpenCV 4 loads.
        timm: A folder for timm.create_model("local-dir:FOLDER", pretrained=True).
        overwrite: Replace a file that was edited, or that `export` did not write.
        options: `backbone` and `method` of `afield.load`.
    """
    if output is None and timm is None:
        raise AfieldError("Name what to write: --output model.onnx, or --timm FOLDER.")
    if output is None and (int8 or fixed_size):
        raise AfieldError("--int8 and --fixed-size need --output model.onnx.")
    if (images is not None or force) and not int8:
        raise AfieldError("--images and --force need --int8.")
    if int8 and fixed_size:
        raise AfieldError("An --int8 file needs ONNX Runtime, so it cannot be --fixed-size.")
    if output is not None and Path(output).suffix.lower() != ".onnx":
        raise AfieldError(f"--output must be a file that ends in .onnx, not {output}.")
    how: dict[str, Any] = {"inputs": [run], "overwrite": overwrite}
    if output is not None:
        file = OutputFile(output, "an export", **how)
        beside = OutputFile(description_path(file.path), "an export's description", **how)
    options["device"] = "cpu"
    model: Any = load(run, **options)
    if isinstance(model, OnnxClassifier) and (int8 or timm is not None):
        raise AfieldError(f"{'--int8' if int8 else '--timm'} needs a run, not {model.path}.")
    if fixed_size:
        model.require_whole_images("--fixed-size")
    if timm is not None:
        folder = _timm_folder(model, timm, **how)
    written = []
    if output is not None:
        if int8:
            content, found = _in_int8(model, run, images, force, Progress(progress))
        else:
            content, found = _in_float32(model, fixed_size)
        description = describe(OnnxClassifier(content))
        file.write(content)
        beside.write(description)
        written.append(replace(found, path=str(file.path), description=str(beside.path)))
    if timm is not None:
        from afield.exporters.timm import export_timm

        if model.rule is not None:
            log.warning("The backbone for timm has no head, and so no decision rule.")
        difference = export_timm(model, folder)
        written.append(Export(str(folder.path), "timm", difference, model_id=model.model_id))
    return written


def _timm_folder(model: "Classifier", path: PathLike, **how: Any) -> OutputFolder:
    """It refuses before anything is written."""
    from afield.exporters.timm import FILE_NAMES, timm_architecture
    from afield.inference.model_file import is_model_file

    if is_model_file(Path(path, FILE_NAMES[1]).expanduser()):
        raise AfieldError(f"{path} is a run, whose model would be lost. Choose another --timm.")
    timm_architecture(model.module.backbone.spec)
    return OutputFolder(path, "backbone", FILE_NAMES, **how)


def _in_float32(model: "Classifier | OnnxClassifier", fixed_size: bool) -> tuple[bytes, Export]:
    """The file's content, once it agrees with the model. An ONNX file keeps its precision."""
    if isinstance(model, OnnxClassifier):
        content = Path(str(model.path)).read_bytes()
    else:
        from afield.exporters.onnx import require_exportable, to_onnx

        require_exportable(model)
        content = to_onnx(model)
    if fixed_size:
        content = to_fixed_size(content, model)
    exported = OnnxClassifier(content)
    found = Export("", "onnx", *check_float(exported, model), exported.precision, exported.model_id)
    return content, replace(found, opencv=check_opencv(content, exported) if fixed_size else None)


def _in_int8(
    model: "Classifier", run: PathLike, images: Any, force: bool, progress: Progress
) -> tuple[bytes, Export]:
    from afield.exporters.onnx import require_exportable, to_onnx

    if model.module.backbone.spec.coreset:
        raise AfieldError(
            "An anomaly detector, adapted or not, cannot be exported in int8, whose rounding "
            "would count as novelty. Export it without --int8."
        )
    require_exportable(model)
    sample, parent = int8_images(model, run, images), model.model_id
    if had_rule := model.rule is not None:
        model = model.derive(rule=None, seen=model.metadata.seen.without("calibration"))
    content = to_onnx(model, True, sample.calibration, parent)

    def require(faults: list[str]) -> None:
        if faults and not force:
            raise AfieldError(
                f"The int8 file was not written. {' '.join(faults)} Export without --int8, or "
                "pass --force to write it all the same."
            )
        for fault in faults:
            log.warning("The int8 file fails a check. %s", fault)

    exact = to_onnx(model)
    seconds = int8_checks.seconds_per_image([content, exact], sample.calibration[0])
    require(int8_checks.judge_speed(seconds[0], seconds[1], len(exact)))
    exported = OnnxClassifier(content)
    found = int8_checks.compare(exported, model, sample.check, progress)
    require(found.faults)
    if not found.faults:
        int8_checks.warn_of_weak_evidence(found.by_class)
    if had_rule:
        log.warning(
            "The int8 file has no decision rule, because a guarantee that was measured in float32 "
            "does not hold in int8. Give it one with `afield calibrate FILE.onnx DATA`."
        )
    result = Export("", "onnx", *found[:3], "int8", exported.model_id)
    return content, replace(result, by_class=found.by_class, speedup=seconds[1] / seconds[0])
