"""A run's records as TensorBoard scalars."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from afield.config.options import parse_assignments
from afield.errors import import_extra


class TensorBoardLog:
    def __init__(self, folder: Path) -> None:
        import_extra("tensorboard", "train.tensorboard", "tensorboard")
        self.folder = folder
        self._written = 0

    def write(self, records: list[dict[str, Any]]) -> None:
        """Add the new records. The first call replaces what an interrupted run had logged."""
        from torch.utils.tensorboard import SummaryWriter

        if not self._written:
            for stale in self.folder.glob("events.out.tfevents.*"):
                stale.unlink()
        if not records[self._written :]:
            return
        with SummaryWriter(str(self.folder), filename_suffix=f".{self._written}") as writer:
            for record in records[self._written :]:
                for name, step, value in _scalars(record):
                    writer.add_scalar(name.replace(".", "/", 1), value, step)
        self._written = len(records)


def _scalars(record: dict[str, Any]) -> Iterator[tuple[str, int, float]]:
    for name, value in parse_assignments(record).items():
        if name.startswith("loss_curves."):
            yield from ((name, step, loss) for step, loss in value)
        elif name != "step" and value is not None:
            yield name, record["step"], value
