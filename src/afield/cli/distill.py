"""`afield distill`."""

from pathlib import Path

from afield.cli import flags
from afield.cli.flags import option
from afield.cli.output import print_json, print_table, quoted
from afield.views.outcomes import distilled_sentences, with_interval

_MOST_CLASSES_SHOWN = 20


def distill(
    run: flags.Model,
    images: flags.Images,
    out: Path = option("RUN2", "Output folder for the student's run.", ...),
    test: list[Path] | None = option("IMAGES", "Held-out images. Default: a fifth. Repeatable."),
    backbone: str | None = option("NAME", "The student's. Default: DINOv2-small at 70 pixels."),
    image_size: flags.ImageSize = None,
    steps: flags.Steps = None,
    seed: int | None = option("N", "Random seed."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Train a small, fast model that predicts as RUN does."""
    options = flags.given(locals())
    from afield.distillation.distill import distill

    student = distill(**options)
    if json:
        print_json(student.summary)
        return
    about = student.summary["distilled"]
    worst = sorted(
        about["classes"].items(), key=lambda x: (not x[1]["images"], x[1]["agreement"] or 0)
    )
    print_table(
        ("class", "teacher's images", "student's images", "agreement"),
        [
            (name, x["images"], x["student_images"], with_interval(x["agreement"], x["interval"]))
            for name, x in worst[:_MOST_CLASSES_SHOWN]
        ],
    )
    print(*distilled_sentences(about), sep="\n")
    print(f"Next: afield export {quoted(student.path)} --output student.onnx")
