"""Executing planned runs on Ray. A lost worker's run is tried again, from its checkpoint."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from afield.errors import AfieldError, first_line, missing_extra
from afield.studies.index import FILE_NAME
from afield.studies.sweep.expansion import PlannedRun
from afield.studies.sweep.preflight import DatasetInfo
from afield.studies.sweep.workers import Outcome, attempt, record_failure

_RETRIES = 3


def import_ray(local: bool) -> Any:
    if local:  # A cluster of one machine listens on the loopback address only, and reports nothing.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        raise missing_extra("A sweep on Ray", "ray", "ray") from error
    return ray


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
