"""Executing planned runs, here or on Ray. A run that fails is recorded, and the rest go on."""

import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from afield.data.open import absolute_location
from afield.data.settings import LISTING_SETTINGS, DataSettings
from afield.errors import AfieldError, first_line, import_extra
from afield.files import write_json
from afield.runs.inputs import RunInputs
from afield.runtime.memory import is_out_of_memory
from afield.storage.outputs import OutputFolder
from afield.storage.run_folder import FolderInUseError
from afield.studies.index import FAILURE_NAME, FILE_NAME, run_folder
from afield.studies.sweep.expansion import PlannedRun
from afield.studies.sweep.preflight import DatasetInfo, quiet

# A run and what became of it: done, failed, or running in another process.
Outcome = tuple[PlannedRun, str]
_RETRIES = 3


def attempt(
    run: PlannedRun, dataset: DatasetInfo, sweep: Path, device: str | None, progress: bool = False
) -> str:
    """Start or resume one run, here and now."""
    from afield.runs.pipeline import run_pipeline

    folder = run_folder(sweep, run.name)
    try:
        (folder.path / FAILURE_NAME).unlink(missing_ok=True)
        with nullcontext() if progress else quiet():
            settings = run.settings(device=device)
            OutputFolder.for_run(folder.path, inputs=[settings.model.weights], overwrite=True)
            inputs = _inputs_of(run, settings.data, dataset)
            run_pipeline(inputs, settings, folder, progress=progress)
    except FolderInUseError:
        return "running"
    except AfieldError as error:
        return record_failure(run, sweep, str(error))
    except Exception as error:  # A fault in a user's method, say.
        message = f"{type(error).__name__}: {first_line(error)}."
        if is_out_of_memory(error):
            message = "It ran out of memory. Use fewer --jobs, or a smaller batch or image."
        return record_failure(run, sweep, message, traceback.format_exc())
    return "done"


def _inputs_of(run: PlannedRun, settings: DataSettings, dataset: DatasetInfo) -> RunInputs:
    """The data as the sweep has read it, unless this row or this machine reads other files."""
    alike = all(getattr(settings, n) == getattr(dataset.settings, n) for n in LISTING_SETTINGS)
    if alike and dataset.inputs and dataset.location == absolute_location(run.data):
        return dataset.inputs
    return RunInputs.open(run.data, settings)


def record_failure(run: PlannedRun, sweep: Path, error: str, trace: str | None = None) -> str:
    failure = {"run": run.title, "error": error, "traceback": trace}
    write_json(run_folder(sweep, run.name).path / FAILURE_NAME, failure)
    return "failed"


def local_devices(device: str | None, jobs: int | None) -> list[str | None]:
    """The device of each run that goes at the same time: by default, one for each GPU."""
    from afield.runtime.devices import choose_device, usable_gpus

    choose_device(device or "auto")  # A wrong name stops the sweep here, not each run.
    gpus = usable_gpus() if device in (None, "auto", "cuda") else []
    devices: list[str | None] = [f"cuda:{index}" for index in gpus] or [device]
    return [devices[job % len(devices)] for job in range(jobs or len(devices))]


def run_locally(
    runs: Sequence[PlannedRun],
    datasets: Mapping[str, DatasetInfo],
    sweep: Path,
    devices: Sequence[str | None],
    progress: bool,
) -> Iterator[Outcome]:
    if len(devices) == 1:
        return (
            (run, attempt(run, datasets[run.dataset], sweep, devices[0], progress)) for run in runs
        )
    return _in_processes(runs, datasets, sweep, devices)


def _in_processes(
    runs: Sequence[PlannedRun],
    datasets: Mapping[str, DatasetInfo],
    sweep: Path,
    devices: Sequence[str | None],
) -> Iterator[Outcome]:
    """A pool of one for each device, so that a process that dies takes only its own run along."""
    import torch

    spawn = multiprocessing.get_context("spawn")
    watched, held = spawn.Pipe(duplex=False)

    def new_pool() -> ProcessPoolExecutor:
        threads = max(1, torch.get_num_threads() // len(devices))
        return ProcessPoolExecutor(1, spawn, _start_worker, (watched, threads))

    pools, waiting = [new_pool() for _ in devices], list(reversed(runs))
    busy: dict[Future[str], tuple[PlannedRun, int]] = {}
    try:
        while waiting or busy:
            for slot in set(range(len(devices))) - {slot for _, slot in busy.values()}:
                if waiting:
                    run = waiting.pop()
                    arguments = run, datasets[run.dataset], sweep, devices[slot]
                    busy[pools[slot].submit(attempt, *arguments)] = run, slot
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                run, slot = busy.pop(future)
                try:
                    yield run, future.result()
                except BrokenProcessPool:
                    pools[slot] = new_pool()
                    yield run, record_failure(run, sweep, "Its process died; memory may be short.")
    finally:
        with watched, held:
            if busy:  # Interrupted: the runs will resume from their checkpoints.
                held.close()
            for pool in pools:
                pool.shutdown(cancel_futures=True)


def _start_worker(parent: Connection, threads: int) -> None:
    """End this process when the pipe closes, as it does however the parent dies."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            parent.recv_bytes()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which decides.
    import torch

    torch.set_num_threads(threads)


def import_ray(local: bool) -> Any:
    if local:  # A cluster of one machine listens on the loopback address only, and reports nothing.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    return import_extra("ray", "A sweep on Ray", "ray")


def start_local_ray(**resources: Any) -> str:
    """Start a Ray of this machine alone, which contacts no other host. Return its address."""
    ray = import_ray(local=True)
    from ray._private.node import Node

    # Even with the dashboard and usage reports off, this server asks cloud metadata addresses
    # where it is running. Ray has no switch for that, and tasks do not need the server.
    with patch.object(Node, "start_api_server", create=True):
        context = ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=2**27,
            logging_level=logging.ERROR,
            **resources,
        )
    return context.address_info["gcs_address"]


def run_on_ray(
    runs: Sequence[PlannedRun],
    datasets: Mapping[str, DatasetInfo],
    sweep: Path,
    address: str | None,
    jobs: int | None,
    device: str | None,
) -> Iterator[Outcome]:
    """Each run takes a GPU if the cluster has any, and else an equal part of the CPUs."""
    ray = import_ray(local=address is None)
    if started_here := not ray.is_initialized():
        _connect(ray, address)
    try:
        task = ray.remote(max_retries=_RETRIES, **_resources_per_run(ray, jobs, device))(
            _attempt_on_worker
        )
        shared = {name: ray.put(dataset) for name, dataset in datasets.items()}
        waiting = list(reversed(runs))
        busy: dict[Any, PlannedRun] = {}
        while waiting or busy:
            while waiting and len(busy) < (jobs or len(runs)):
                run = waiting.pop()
                busy[task.remote(run, shared[run.dataset], sweep.resolve(), device)] = run
            (finished,), _ = ray.wait(list(busy))
            run = busy.pop(finished)
            try:
                yield run, ray.get(finished)
            except ray.exceptions.RayError as error:
                cause = first_line(getattr(error, "cause", None) or error)
                yield run, record_failure(run, sweep, f"Ray could not finish it: {cause}.")
    finally:
        if started_here:
            ray.shutdown()


def _connect(ray: Any, address: str | None) -> None:
    if address is None:
        start_local_ray()
        return
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise AfieldError(
            f"Cannot reach Ray at {address}: {first_line(error)}. Check it with `ray status`."
        ) from error


def _resources_per_run(ray: Any, jobs: int | None, device: str | None) -> dict[str, float]:
    resources = ray.cluster_resources()
    if resources.get("GPU") and device != "cpu":
        return {"num_gpus": 1, "num_cpus": 1}
    largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
    cpus = resources.get("CPU", 0) / jobs if jobs else 1
    return {"num_cpus": max(min(int(cpus), largest), 1)}


def _attempt_on_worker(
    run: PlannedRun, dataset: DatasetInfo, sweep: Path, device: str | None
) -> str:
    if not (sweep / FILE_NAME).is_file():
        raise AfieldError(f"A worker cannot see {sweep}. Put --out on shared storage")
    return attempt(run, dataset, sweep, device)
