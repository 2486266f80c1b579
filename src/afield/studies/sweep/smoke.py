"""Shrinking any plan to a run of seconds, on generated images and tiny random backbones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from afield.data.benchmarks.registry import find_benchmark
from afield.data.names import match_domains, name_key
from afield.files import atomic_path
from afield.models.names import CONVTRAN_PREFIX, CONVTRAN_TRUNKS
from afield.runs.settings import merge_layers
from afield.seeds import stream
from afield.studies.sweep.expansion import shared_settings
from afield.studies.sweep.plan import Plan, Row, Search
from afield.studies.sweep.preflight import dataset_info

_TRANSFORMER = re.compile(r"vit|deit|dino|swin|beit|eva|clip|[/\\](?!resnet)", re.IGNORECASE)
_SMALL = {
    "model.pretrained": False,
    "model.weights": None,
    "model.image_size": 32,
    "train.steps": 2,
    "train.eval_every": 1,
    "train.batch_size": 2,
    "train.threads": 1,
    "data.layout": "domains",
    "data.lists": None,
    "data.validation": 0.34,
    "average.batch_norm_batches": 1,
}


def shrink(plan: Plan, folder: Path) -> Plan:
    """The plan cut to one data set, two columns, two seeds and two candidates, with every row."""
    dataset, data = next(iter(plan.datasets.items()))
    benchmark = find_benchmark(data)
    domains = benchmark.domains if benchmark else tuple(dataset_info(plan, dataset, False).sizes)
    wanted = {name_key(name) for name in plan.header.holdout}
    columns = [name for name in domains if name_key(name) in wanted] or list(domains)
    columns = [name for name in columns if _is_file_name(name)][:2]
    others = [name for name in domains if name not in columns and _is_file_name(name)]
    named = [row.settings.get("domains.sources", ()) for row in plan.rows]
    named.append(shared_settings(plan, dataset).get("domains.sources", ()))
    sources = match_domains([name for names in named for name in names], domains)
    _write_images(folder, list(dict.fromkeys([*columns, *others[:2], *sources])))
    many_rows = len(plan.rows) > 6
    return replace(
        plan,
        header=replace(plan.header, holdout=tuple(columns[: 1 if many_rows else 2])),
        datasets={dataset: str(folder.resolve())},
        seeds=plan.seeds[: 1 if many_rows else 2],
        rows=tuple(_shrink_row(plan, row, shared_settings(plan, dataset)) for row in plan.rows),
        smoke=True,
    )


def _shrink_row(plan: Plan, row: Row, shared: Mapping[str, Any]) -> Row:
    backbone = plan.resolve(merge_layers(shared, row.settings)).model.backbone
    if backbone in CONVTRAN_TRUNKS or backbone.startswith(CONVTRAN_PREFIX):
        tiny = "convtran:test_resnet"
    else:
        tiny = "vit_micro" if _TRANSFORMER.search(backbone) else "test_resnet"
    small = _SMALL | {"model.backbone": tiny}
    grid = {key: values for key, values in row.search.grid.items() if key not in small}
    grid = {key: values[: 1 if i else 2] for i, (key, values) in enumerate(grid.items())}
    return Row(row.label, merge_layers(row.settings, small), Search(grid, min(row.search.draws, 2)))


def _is_file_name(domain: str) -> bool:
    return domain.isprintable() and not re.search(r"^\.|[/\\]|.{80}", domain)


def _write_images(folder: Path, domains: Sequence[str]) -> None:
    """Two classes, light and dark, under a tint for each domain."""
    for domain in domains:
        rng = stream("smoke", domain)
        tint = rng.integers(0, 80, 3)
        for number in range(12):
            label = number % 2
            pixels = (rng.integers(0, 80, (32, 32, 3)) + tint + 90 * label).astype(np.uint8)
            path = folder / domain / ("dark", "light")[label] / f"{number}.png"
            if not path.exists():
                with atomic_path(path) as partial:
                    Image.fromarray(pixels).save(partial, "PNG")
