"""Finding a method's class by name, by file, or among installed packages."""

import hashlib
import importlib
import importlib.util
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afield.errors import AfieldError, first_line, unknown_name

if TYPE_CHECKING:
    from afield.methods.contract import Method

ENTRY_POINT_GROUP = "afield.methods"

# Name, which is also the module's, to class and one line of description.
BUILT_IN = {
    "erm": ("ERM", "Empirical risk minimisation: cross-entropy on the pooled sources"),
    "irm": ("IRM", "Invariant risk minimisation"),
    "groupdro": ("GroupDRO", "Group DRO: upweights the domains with the highest loss"),
    "mixup": ("Mixup", "Mixup between pairs of domains"),
    "mldg": ("MLDG", "Meta-learning: a step on one domain must help another"),
    "coral": ("CORAL", "Deep CORAL: aligns feature means and covariances across domains"),
    "mmd": ("MMD", "Maximum mean discrepancy: aligns feature distributions"),
    "dann": ("DANN", "Domain-adversarial training"),
    "cdann": ("CDANN", "Class-conditional DANN"),
    "mtl": ("MTL", "Marginal transfer learning: the head also sees the domain's mean feature"),
    "sagnet": ("SagNet", "Style-agnostic networks: separate content and style heads"),
    "arm": ("ARM", "Adaptive risk minimisation: a context channel computed from the batch"),
    "vrex": ("VREx", "Variance risk extrapolation: penalises the variance of domain losses"),
    "rsc": ("RSC", "Representation self-challenging: masks the most predictive features"),
    "selfreg": ("SelfReg", "Contrastive regularisation between images of one class"),
    "mdsdi": ("MDSDI", "Meta-learning with domain-specific and domain-invariant backbones"),
    "sdvit": ("SDViT", "Self-distillation from the final logits into a random block"),
    "swad": ("SWAD", "ERM with SWAD weight averaging"),
}


def installed_methods() -> dict[str, str]:
    """Methods that other packages offer, with where they are. Nothing is imported."""
    offered = entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: entry.value for entry in offered if entry.name not in BUILT_IN}


def built_in_method(name: str) -> "type[Method]":
    return getattr(importlib.import_module(f"afield.methods.{name}"), BUILT_IN[name][0])


def find_method(method: "str | type[Method]") -> "type[Method]":
    """The class for a built-in name, an entry point's name, `FILE.py:Class`, or a class."""
    if not isinstance(method, str):
        return _checked(method, getattr(method, "__name__", repr(method)))
    if method.lower() in BUILT_IN:
        return built_in_method(method.lower())
    file, colon, class_name = method.rpartition(":")
    if colon and file.endswith(".py"):
        return _checked(_from_file(Path(file).expanduser(), class_name), method)
    if method.endswith(".py"):
        raise AfieldError(f"Name the class as well as the file: --method {method}:MyMethod.")
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=method):
        try:
            return _checked(entry.load(), method)
        except (ImportError, AttributeError) as error:
            raise AfieldError(
                f"Cannot import the method '{method}': {first_line(error)}."
            ) from error
    raise unknown_name("method", method, [*BUILT_IN, *installed_methods()])


def built_in_name(method: "type[Method]") -> str | None:
    """The name of a built-in method's class; None for anyone else's."""
    name = method.__module__.removeprefix("afield.methods.")
    return name if name != method.__module__ and name in BUILT_IN else None


def _from_file(path: Path, class_name: str) -> Any:
    if not path.is_file():
        raise AfieldError(f"The method's file {path} does not exist.")
    name = "afield_method_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    # Dataclasses look their module up by name while the file runs.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # The user's code may raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise AfieldError(f"Cannot import the method's file {path}. {cause}.") from error
    if not hasattr(module, class_name):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == name
        ]
        raise unknown_name(f"class in {path}:", class_name, own)
    return getattr(module, class_name)


def _checked(candidate: Any, name: str) -> "type[Method]":
    from afield.methods.contract import Method

    if not (isinstance(candidate, type) and issubclass(candidate, Method)):
        raise AfieldError(f"The method {name} must be a subclass of afield.Method.")
    if candidate.updates is Method.updates:
        raise AfieldError(f"The method {name} states no loss: give it `updates(self, batch)`.")
    return candidate
