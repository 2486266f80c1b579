"""The guard on outputs: afield replaces only what it wrote, if nobody has edited it since.

Make an `OutputFile` or an `OutputFolder` before the work starts, because that is when it refuses.
Then write inside `writing()`, which checks again and changes nothing until the block has ended.

Files are recognised by their SHA-256. A folder lists its own in a hidden record, which goes along
when it is moved or copied. A lone file has nowhere to keep one, so its digest is noted in the cache
folder, and in an extended attribute that outlasts the cache.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from afield.errors import AfieldError, cannot_write, listing, require_known_format
from afield.files import PathLike, atomic_path, read_json_object, write_json
from afield.home import cache_folder, private_cache_folder
from afield.storage.migrations.crossval import unrecorded_results
from afield.storage.run_folder import (
    FINAL_NAME,
    MODEL_NAME,
    RUN_FILES,
    DamagedRunError,
    RunFolder,
    damaged,
    folder_kind,
    locked,
)
from afield.storage.site_folder import DATABASE_NAME

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD_NAME, STAGING_NAME = ".afield.json", ".staging"
_ATTRIBUTE, _LEDGER = "user.afield", "outputs"
_LOCK_SECONDS = 10
_NOT_OURS = "was edited, or this version of afield has no record of writing it"


class OutputFile:
    """One file that a command will write.

    Args:
        kind: What it holds, such as "predictions". One kind never replaces another.
        inputs: What the command reads. Items that are not paths are ignored.
        overwrite: Replace any file that is not an input.
    """

    def __init__(
        self, path: PathLike, kind: str, *, inputs: Iterable[Any] = (), overwrite: bool = False
    ) -> None:
        self.path, self.kind, self.overwrite = Path(path).expanduser(), kind, overwrite
        self._inputs = _identities(inputs)
        with _writing_errors(self.path):
            if self.path.is_dir():
                raise AfieldError(f"{self.path} is a folder. Name a file to write.")
            if self.path.is_file() or not self.path.exists():
                _require_writable(Path(os.path.realpath(self.path)).parent)
            self._check()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield the temporary path to write to. A pipe or a device is yielded itself."""
        with atomic_path(self.path) as partial:
            yield partial
            if partial != self.path:
                self._check()
                _remember(partial, self._mark(partial))
                with suppress(OSError):
                    partial.chmod(self.path.stat().st_mode | 0o600)

    def write(self, content: str | bytes) -> None:
        """Write bytes, or text as UTF-8."""
        if isinstance(content, str):
            content = content.encode("utf-8", "backslashreplace")
        with self.writing() as partial:
            partial.write_bytes(content)

    def _check(self) -> None:
        if not self.path.is_file():
            return
        _require_no_input(self.path, self._inputs)
        if self.overwrite or not self.path.stat().st_size:
            return
        if not _is_remembered(self.path, self._mark(self.path)):
            raise AfieldError(
                f"{self.path} exists, and {_NOT_OURS} as {self.kind}. "
                "Choose another name, or pass --overwrite to replace it."
            )

    def _mark(self, file: Path) -> str:
        return hashlib.sha256(f"{self.kind} {_digest(file)}".encode()).hexdigest()


class OutputFolder:
    """Files that belong together, such as a report's. Other files in the folder are left alone.

    Args:
        kind: What it holds, such as "evaluation". One kind never replaces another.
        names: The files that may be written. The first is never absent while the set is replaced,
            and the last appears last. Old and new files are never in the folder together.
        inputs: What the command reads. Items that are not paths are ignored.
        overwrite: Replace a finished run; and go on past an edited file, which is then renamed.
    """

    def __init__(
        self,
        path: PathLike,
        kind: str,
        names: Sequence[str],
        *,
        inputs: Iterable[Any] = (),
        overwrite: bool = False,
    ) -> None:
        self.path, self.kind, self.overwrite = Path(path).expanduser(), kind, overwrite
        self.names, self._inputs = list(names), _identities(inputs)
        with _writing_errors(self.path):
            _require_writable(self.path)
            self._check()

    @classmethod
    def for_run(
        cls, path: PathLike, *, inputs: Iterable[Any] = (), overwrite: bool = False
    ) -> "OutputFolder":
        """A run's folder. Write it as `RunFolder(staging)`."""
        logs = RunFolder(path).tensorboard.glob("events.out.tfevents.*")
        names = [*RUN_FILES[:-1], *(f"tensorboard/{file.name}" for file in logs), RUN_FILES[-1]]
        return cls(path, "run", names, inputs=inputs, overwrite=overwrite)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files take the old ones' place when the block has ended."""
        with locked(self.path, _LOCK_SECONDS), self._staging() as new:
            yield new

    def clear(self) -> None:
        """Delete afield's files. The caller holds the folder's lock."""
        with self._staging():
            pass
        (self.path / RECORD_NAME).unlink(missing_ok=True)

    def record(self) -> None:
        """Note the files that were written in place, so that a later edit is noticed."""
        self._write_record({n: [_digest(self.path / n)] for n in self.names if self._has(n)})

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        staging = self.path / STAGING_NAME
        new = staging / "new" / self.path.resolve().name  # Pages are titled after their folder.
        with _writing_errors(self.path):
            shutil.rmtree(staging, ignore_errors=True)  # A killed process left it.
            try:
                new.mkdir(parents=True)
                yield new
                self._commit(new, staging / "old")
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _commit(self, new: Path, old: Path) -> None:
        staged = [file.relative_to(new).as_posix() for file in new.rglob("*") if file.is_file()]
        digests, recorded = {name: [_digest(new / name)] for name in staged}, self._record()[1]
        names = list(dict.fromkeys([*self.names[:-1], *recorded, *staged]))
        names = [name for name in names if name != self.names[-1]] + self.names[-1:]
        edited = [n for n in self._edited(names) if [_digest(self.path / n)] != digests.get(n)]
        # Until the last file has moved, the record lists both sets.
        self._write_record({name: digests.get(name, []) + recorded.get(name, []) for name in names})
        with ExitStack() as undo:
            for number, name in reversed(list(enumerate(names))):
                file = self.path / name
                if name in edited:
                    _move(file, kept := _unused_name(file), undo)
                    log.warning("%s %s, so it is kept as %s.", file, _NOT_OURS, kept.name)
                elif os.path.lexists(file) and (number or name not in staged):
                    _move(file, old / name, undo)
            arriving = [name for name in names if name in digests]
            for name in arriving[:1]:
                _move(new / name, self.path / name)
            undo.pop_all()  # From here on, putting old files back would mix the two sets.
        for name in arriving[1:]:
            _move(new / name, self.path / name)
        with suppress(AfieldError):
            self._write_record(digests)

    def _check(self) -> None:
        """Without the lock, so again if another writer has replaced the files meanwhile."""
        while True:
            record = self._record()
            try:
                self._edited(self.names)
                return
            except (AfieldError, OSError):
                if self._record() == record:
                    raise

    def _edited(self, names: Sequence[str]) -> list[str]:
        """The files to keep under another name. Raises unless the folder may be written."""
        kind, recorded = self._record()
        kind = folder_kind(self.path) or kind
        present = [name for name in dict.fromkeys([*names, *recorded]) if self._has(name)]
        for name in present:
            _require_no_input(self.path / name, self._inputs)
            if (self.path / name).is_dir():
                raise AfieldError(f"{self.path / name} is a folder. Choose another output folder.")
        if kind not in (None, self.kind) and (present or folder_kind(self.path)):
            raise AfieldError(f"{self.path} holds {_a(kind)}. Choose another --out.")
        edited = [n for n in present if _digest(self.path / n) not in recorded.get(n, ())]
        if self.kind == "run" and present:
            self._require_replaceable_run(present, bool(edited), is_recorded=bool(recorded))
            # Training writes in place, so a run's usual files may have no record yet.
            return [name for name in edited if name in recorded or name not in self.names]
        # Resuming a cross-validation must not need --overwrite, which would train it again.
        is_resumed = kind == self.kind == "cross-validation" and not recorded
        if is_resumed:
            edited = [name for name in edited if name not in unrecorded_results(self.path)]
        if edited and not (self.overwrite or is_resumed):
            raise AfieldError(
                f"{self.path / edited[0]} exists, and {_NOT_OURS}. Move it, choose another "
                f"folder, or pass --overwrite, which keeps {listing(edited)} under another name."
            )
        return edited

    def _require_replaceable_run(self, present: list[str], edited: bool, is_recorded: bool) -> None:
        run = RunFolder(self.path)
        if not (is_recorded or run.is_afields()):
            raise AfieldError(
                f"{self.path} is no afield run, and its {listing(present)} would be replaced. "
                "Choose another --out."
            )
        if run.config.exists() and run.is_afields():
            with suppress(DamagedRunError):
                run.read_config()  # A newer afield's run is refused.
        if not self.overwrite and (edited or run.summary.exists()):
            if not run.config.exists():
                raise damaged(run.config, "it is missing")
            raise AfieldError(f"{self.path} holds a run. Choose another --out or pass --overwrite.")

    def _has(self, name: str) -> bool:
        return (self.path / name).exists()

    def _record(self) -> tuple[str | None, dict[str, list[str]]]:
        """The kind, and each file's digests. A missing or damaged record lists no file."""
        try:
            record = read_json_object(self.path / RECORD_NAME)
            version, kind = int(record["format_version"]), str(record["kind"])
            files = {name: list(digests) for name, digests in record["files"].items()}
        except (AfieldError, KeyError, TypeError, ValueError, AttributeError):
            return None, {}
        require_known_format(self.path, version, FORMAT_VERSION)
        inside = self.path.resolve()
        return kind, {n: d for n, d in files.items() if inside in (inside / n).resolve().parents}

    def _write_record(self, files: dict[str, list[str]]) -> None:
        files = {name: digests for name, digests in files.items() if digests}
        record = {"format_version": FORMAT_VERSION, "kind": self.kind, "files": files}
        write_json(self.path / RECORD_NAME, record)


def _a(kind: str) -> str:
    return f"{'an' if kind[:1] in 'aeiou' else 'a'} {kind}"


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _remember(file: Path, mark: str) -> None:
    with suppress(OSError, AttributeError):  # Python has extended attributes on Linux only.
        os.setxattr(file, _ATTRIBUTE, mark.encode())
    with suppress(OSError):
        (private_cache_folder(_LEDGER) / mark).touch(0o600)


def _is_remembered(file: Path, mark: str) -> bool:
    with suppress(OSError, AttributeError):
        if os.getxattr(file, _ATTRIBUTE) == mark.encode():
            return True
    return os.path.lexists(cache_folder() / _LEDGER / mark)


def _identities(inputs: Iterable[Any]) -> set[tuple[int, int]]:
    """The device and inode of each input file, under whatever name."""
    found = set()
    for each in inputs:
        if isinstance(each, str) and "," in each:  # DATA may be several manifests: a.csv,b.csv.
            found |= _identities(each.split(","))
        if isinstance(each, list | tuple):
            found |= _identities(each)
        elif isinstance(path := getattr(each, "path", each), str | os.PathLike):
            for file in _files_of(Path(os.path.expanduser(path))):  # noqa: PTH111 (never raises)
                with suppress(OSError, ValueError):
                    found.add((file.stat().st_dev, file.stat().st_ino))
    return found


def _files_of(path: Path) -> list[Path]:
    """A run, a cross-validation or a site stands for the files that its model needs."""
    if os.path.lexists(database := path / DATABASE_NAME):
        return [database, *path.glob("versions/*/*")]
    runs = [run for run in (path, path / FINAL_NAME) if os.path.lexists(run / MODEL_NAME)]
    return [run / name for run in runs for name in RUN_FILES] or [path, path / "model.onnx"]


def _require_no_input(file: Path, inputs: set[tuple[int, int]]) -> None:
    if (file.stat().st_dev, file.stat().st_ino) in inputs:
        raise AfieldError(
            f"{file} is an input of this command, so it cannot be replaced. Choose another output."
        )


def _require_writable(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise AfieldError(f"{nearest} is a file, so nothing can be written in it. Name a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise AfieldError(f"Cannot write in {nearest}: permission denied. Choose another folder.")


@contextmanager
def _writing_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


def _move(source: Path, target: Path, undo: ExitStack | None = None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    if undo is not None:
        undo.callback(target.replace, source)


def _unused_name(file: Path) -> Path:
    names = (file.with_name(f"{file.stem}.kept-{number}{file.suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
