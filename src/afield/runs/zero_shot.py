"""`afield.zero_shot`: a run from the names of its classes, with no images."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from afield.config.options import build_section
from afield.data.names import name_key, tidy
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing, needing_extras
from afield.files import PathLike, write_text
from afield.inference.metadata import ModelMetadata
from afield.models.settings import ModelSettings
from afield.runs.result import Run
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import RunFolder
from afield.version import __version__
from afield.views.pages import render_page

BACKBONE = "google/siglip-base-patch16-224"
PROMPT = "a photo of {}"


@needing_extras("A zero-shot model")
def zero_shot(
    classes: Sequence[str] | Mapping[str, str],
    out: PathLike,
    *,
    prompt: str = PROMPT,
    backbone: PathLike = BACKBONE,
    overwrite: bool = False,
) -> Run:
    """Make a run whose head is SigLIP's embedding of each class's name. Nothing is measured.

    Args:
        classes: Names, each of which may be "CLASS=DESCRIPTION"; or a dict of descriptions.
        prompt: The text for a class. Its description, or else its name, stands in for {}.
        backbone: A SigLIP model on the Hub or in a folder. It runs at its own input size.
        overwrite: Replace the run in `out`.
    """
    began, texts = time.monotonic(), _texts(classes, prompt)
    settings = build_section(ModelSettings, "model", {"backbone": backbone})
    output = OutputFolder.for_run(out, inputs=[backbone], overwrite=overwrite)
    # The checks above need not wait for torch.
    import torch

    from afield.inference.backends.torch import Classifier
    from afield.models.classifier import ClassifierModule
    from afield.models.create import create_backbone
    from afield.models.text_head import text_head

    with torch.random.fork_rng(devices=[]):
        head = text_head(settings.backbone, list(texts.values()))
        tower = create_backbone(settings)
        tower.spec = spec = replace(tower.spec, pool="unit")
        module = ClassifierModule(tower, len(texts)).eval()
    module.head.load_state_dict({name: torch.tensor(x) for name, x in vars(head).items()})
    model = Classifier(module, ModelMetadata(tuple(texts), (), DataSettings.intensity), "cpu")
    summary = {
        "model_id": model.model_id,
        "classes": model.classes,
        "sources": [],
        "validation_accuracy": None,
        "holdout_accuracy": {},
        "backbone": spec.name,
        "pretraining": spec.pretraining,
        "image_size": spec.image_size,
        "zero_shot": texts,
    }
    with output.writing() as staging:
        folder = RunFolder(staging)
        folder.start({"afield_version": __version__, "zero_shot": texts})
        model.save(folder.model)
        folder.write_records([])
        name = output.path.resolve().name
        write_text(folder.report, render_page("zero_shot.html", name=name, summary=summary))
        folder.finish(summary | {"seconds": round(time.monotonic() - began, 2)})
    return Run.read(RunFolder(output.path))


def _texts(classes: Sequence[str] | Mapping[str, str], prompt: str) -> dict[str, str]:
    """By class, what the text tower reads."""
    if "{}" not in prompt:
        raise AfieldError(f"--prompt needs {{}} where the class goes, as in '{PROMPT}'.")
    if isinstance(classes, Mapping):
        pairs = [(str(name), text) for name, text in classes.items()]
    else:
        given = [classes] if isinstance(classes, str) else classes
        pairs = [str(each).partition("=")[::2] for each in given]
    if len(pairs) < 2 or not all(name.strip() for name, _ in pairs):
        raise AfieldError("Name two classes or more, each as an argument of its own: cat dog.")
    keys = [name_key(name) for name, _ in pairs]
    if twice := [f"'{x}'" for (x, _), key in zip(pairs, keys, strict=True) if keys.count(key) > 1]:
        raise AfieldError(f"A class is named twice, in {listing(twice)}. Name each once.")
    return {
        tidy(name): prompt.replace("{}", text.strip() or tidy(name).replace("_", " "))
        for name, text in pairs
    }
