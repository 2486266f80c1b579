"""Train image classifiers that keep working on domains they never saw."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from afield.errors import AfieldError
from afield.version import __version__

if TYPE_CHECKING:
    from afield.data.benchmarks.download import download
    from afield.data.checks.check import check
    from afield.data.images.read import read_image
    from afield.inference.cache import clear_cache
    from afield.inference.classifier import Classifier, load, predict
    from afield.inference.evaluation import Evaluation, evaluate
    from afield.inference.exporters.export import Export, export
    from afield.inference.prediction import Prediction
    from afield.interpret.explain import Explanation, explain
    from afield.interpret.restyle import Restyled, restyle
    from afield.methods.contract import Batch, Group, Method, Needs, Task, Update
    from afield.models.create import create_model
    from afield.options import setting
    from afield.runs.adapt import adapt
    from afield.runs.demo import demo
    from afield.runs.result import Run
    from afield.runs.train import pretrain, train
    from afield.studies.crossval.run import CrossValidation, crossval
    from afield.studies.report.report import Report, report
    from afield.studies.sweep.run import sweep
    from afield.studies.sweep.status import SweepStatus, sweep_status
    from afield.styles.tokens import Stylization, stylization_of, stylize

# Imported on first use, so that `import afield` does not import torch.
_EXPORTS = {
    "data.checks.check": ("check",),
    "data.benchmarks.download": ("download",),
    "data.images.read": ("read_image",),
    "inference.classifier": ("Classifier", "load", "predict"),
    "inference.prediction": ("Prediction",),
    "inference.cache": ("clear_cache",),
    "inference.evaluation": ("Evaluation", "evaluate"),
    "inference.exporters.export": ("Export", "export"),
    "methods.contract": ("Batch", "Group", "Method", "Needs", "Task", "Update"),
    "models.create": ("create_model",),
    "options": ("setting",),
    "runs.adapt": ("adapt",),
    "runs.demo": ("demo",),
    "interpret.restyle": ("Restyled", "restyle"),
    "runs.result": ("Run",),
    "runs.train": ("pretrain", "train"),
    "studies.crossval.run": ("CrossValidation", "crossval"),
    "studies.report.report": ("Report", "report"),
    "studies.sweep.status": ("SweepStatus", "sweep_status"),
    "studies.sweep.run": ("sweep",),
    "styles.tokens": ("Stylization", "stylization_of", "stylize"),
    "interpret.explain": ("Explanation", "explain"),
}

__all__ = [
    "AfieldError",
    "Batch",
    "Classifier",
    "CrossValidation",
    "Evaluation",
    "Explanation",
    "Export",
    "Group",
    "Method",
    "Needs",
    "Prediction",
    "Report",
    "Restyled",
    "Run",
    "Stylization",
    "SweepStatus",
    "Task",
    "Update",
    "__version__",
    "adapt",
    "check",
    "clear_cache",
    "create_model",
    "crossval",
    "demo",
    "download",
    "evaluate",
    "explain",
    "export",
    "load",
    "predict",
    "pretrain",
    "read_image",
    "report",
    "restyle",
    "setting",
    "stylization_of",
    "stylize",
    "sweep",
    "sweep_status",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"afield.{module}"), name)
    raise AttributeError(f"module 'afield' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
