"""`afield check`: what is in the data, and what is wrong with it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from afield.audit.manifest import write_manifest
from afield.audit.report import DataReport
from afield.audit.sheet import write_sheet
from afield.config.options import Assignments
from afield.config.sizes import ImageSize, parse_size
from afield.data.checks.screening import Screener, Screening, why_unusable
from afield.data.images.levels import choose_intensity
from afield.data.images.preprocess import Preprocessing
from afield.data.names import NO_LABELS
from afield.data.open import DataSource, catalogue_of, list_data
from afield.data.problems import Problem
from afield.data.settings import DataSettings, data_settings
from afield.data.stores import FileStore
from afield.errors import AfieldError, needing_extras
from afield.files import PathLike
from afield.storage.outputs import OutputFile

# A quarter of the usual pixels finds copies and wrong labels about as well.
DEEP_IMAGE_SIZE = 112
_PICTURE_SIZE = 192


@needing_extras("This check")
def check(
    data: DataSource,
    *,
    set: Assignments = None,
    manifest: PathLike | None = None,
    sheet: PathLike | None = None,
    deep: bool = False,
    page: PathLike | None = None,
    backbone: PathLike | None = None,
    image_size: ImageSize | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> DataReport:
    """Decode every image, count them by domain and class, and list the problems.

    Args:
        set: `data.*` settings, as {"data.label_column": "dx"} or ["data.label_column=dx"].
        manifest: Write the images, labels and domains as they were read to this CSV file.
        sheet: Write a contact sheet to this PNG file.
        deep: Also find near-duplicates, likely wrong labels and shortcuts.
        page: Write the deep findings, with pictures, to this HTML file.
        backbone: Whose features the deep checks use. The default one runs at 112 pixels.
        overwrite: Replace files that were edited, or that `check` did not write.
    """
    settings = data_settings(set, "a check")
    if not deep and (page or backbone):
        raise AfieldError("--page and --backbone apply only with --deep. Add that.")
    if image_size is not None:
        image_size = parse_size(image_size, "--image-size")
    manifest_file = _output("manifest", manifest, ".csv", data, overwrite)
    sheet_file = _output("sheet", sheet, ".png", data, overwrite)
    page_file = _output("page", page, ".html", data, overwrite)
    found = list_data(data, settings)
    if manifest and not isinstance(found.store, FileStore):
        raise AfieldError("A manifest lists files, and these images are in memory. Leave it out.")
    if deep:
        from afield.inference.embed import feature_extractor

        size = image_size or (None if backbone else DEEP_IMAGE_SIZE)
        model = feature_extractor(settings, backbone, image_size=size, device=device)
    listed = catalogue_of(found, settings)
    screening = Screener(listed, decode_all=True).examine(settings, listed.domains, progress)
    catalogue, report = screening.catalogue, _report(screening, settings, found.sentence)
    everything, channels = np.arange(len(catalogue)), settings.channels
    intensity = choose_intensity(catalogue, everything, settings.intensity, channels)
    how = Preprocessing(image_size or _PICTURE_SIZE, intensity, channels)
    if manifest_file:
        write_manifest(manifest_file, catalogue, found.entries)
    if sheet_file:
        write_sheet(sheet_file, catalogue, how)
    if deep:
        from afield.audit.deep import deep_findings
        from afield.audit.page import write_page

        model.preprocessing = replace(model.preprocessing, intensity=intensity)
        findings = deep_findings(screening, model, progress) if len(catalogue) > 1 else []
        report = replace(report, problems=report.problems + [each.problem for each in findings])
        if page_file:
            write_page(page_file, report, findings, catalogue, how)
    return report


def _output(
    flag: str, path: PathLike | None, suffix: str, data: DataSource, overwrite: bool
) -> OutputFile | None:
    if path is not None and Path(path).suffix.lower() != suffix:
        raise AfieldError(f"--{flag} takes a file that ends in {suffix}, not {path}.")
    if path is None:
        return None
    file, kind = Path(path).expanduser().resolve(), f"a {flag}"
    if overwrite and isinstance(data, str | Path) and file.is_relative_to(Path(data).resolve()):
        with suppress(AfieldError):
            return OutputFile(path, kind, inputs=[data])
        data = file  # The user's tables and images in the data's folder are inputs too.
    return OutputFile(path, kind, inputs=[data], overwrite=overwrite)


def _report(screening: Screening, settings: DataSettings, reading: str) -> DataReport:
    catalogue = screening.catalogue
    names, counts = catalogue.classes, catalogue.counts()
    classes = [name for name, column in zip(names, counts.T, strict=True) if column.any()]
    classes = [name for name in classes if name != NO_LABELS] or classes
    domains = {
        domain: {name: count for name, count in zip(names, row, strict=True) if count}
        for domain, row in zip(catalogue.domains, counts.tolist(), strict=True)
    }
    error = why_unusable(screening, settings)
    problems = list(screening.problems)
    if error is None and len(classes) < 2 and not catalogue.multi_label:
        message = (
            f"The data has only the class '{classes[0]}', so `afield train` makes an anomaly "
            "detector. For a classifier, give the folder that holds the domains, or add a class."
        )
        problems.append(Problem("one_class", classes[0], message))
    return DataReport(len(catalogue), classes, domains, problems, error, reading)
