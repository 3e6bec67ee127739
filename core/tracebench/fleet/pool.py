"""Sends runs to Dask workers. Dask schedules the work, and leases make it harmless to send a run twice."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tracebench.environment.runtime import gpu_names
from tracebench.errors import BadInput, TraceBenchError, Unreachable, import_extra
from tracebench.fleet.job import Job
from tracebench.fleet.queue import Queue
from tracebench.fleet.worker import work_remotely
from tracebench.text.safe_text import shorten

WORKERLESS_SECONDS = 300
_GPU = "GPU"
_BATCH = 25
_TICK_SECONDS = 0.25
_CONNECT_SECONDS = 10
_MAX_FAILURES = 3


def _local_cluster(dask: Any, workers: int, gpus: Sequence[str]) -> Any:
    # Dask runs whatever it is sent, so other users of this machine are kept out with throwaway certificates.
    shared = {"host": "127.0.0.1", "protocol": "tls", "security": dask.Security.temporary()}
    web = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {**shared, **web, "nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    on_gpus = [{"resources": {_GPU: 1}, "env": {"CUDA_VISIBLE_DEVICES": gpu}} for gpu in gpus]
    extras = on_gpus[:workers] or [{}] * workers
    nannies = {at: {"cls": dask.Nanny, "options": options | extra} for at, extra in enumerate(extras)}
    scheduler = {"cls": dask.Scheduler, "options": {**shared, **web, "port": 0}}
    return dask.SpecCluster(nannies, scheduler, security=shared["security"], silence_logs=logging.CRITICAL)


def _wants_gpu(job: Job) -> bool:
    return job.order.replay is not None and job.order.replay.options.device != "cpu"


def _dask() -> Any:
    return import_extra("distributed", "fleet", "a pool of workers")


def check(cluster: str | None) -> None:
    """Check for Dask and validate the cluster's address before the listing, which may be slow.

    A client made with a bad address would also hang at exit.
    """
    dask = _dask()
    if cluster:
        try:
            dask.comm.get_address_host_port(cluster)
        except (ValueError, RuntimeError, ImportError):
            raise BadInput(
                f"'{cluster}' is not a Dask scheduler's address: write it as tcp://HOST:8786"
            ) from None


@contextmanager
def connected(job: Job, cluster: str | None, workers: int | None, runs: int) -> Iterator[Any]:
    dask = _dask()
    # Dask's count respects a container's CPU limit.
    cores = import_extra("dask.system", "fleet", "a pool of workers").CPU_COUNT
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # It would log a failed task's arguments.
    with ExitStack() as stack:
        try:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(gpu_names())))))
            gpus = [gpu for gpu in visible.split(",") if gpu and gpu[0] != "-" and _wants_gpu(job)]
            where = cluster or stack.enter_context(_local_cluster(dask, min(workers or cores, runs), gpus))
            client = stack.enter_context(dask.Client(where, timeout=_CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError, RuntimeError, TypeError, ImportError) as error:
            action = f"reach {cluster}" if cluster else "start workers"
            raise Unreachable(f"cannot {action}: {error}") from None
        yield client


class Dispatcher:
    """The loop that submits unclaimed runs to a Dask cluster."""

    def __init__(self, client: Any, job: Job, queue: Queue, pace: Callable[[int], None]) -> None:
        self._client, self._job, self._queue, self._pace = client, job, queue, pace
        self._submitted: dict[Any, tuple[list[str], float]] = {}
        self._failures = 0

    def step(self) -> bool:
        """Submit more work and wait briefly. Return False if the cluster has no workers."""
        dask = _dask()
        try:
            placement, threads = self._placement()
            self._collect()
            self._submit(placement, threads)
            if self._submitted:
                with self._client.as_current():
                    dask.wait(list(self._submitted), _TICK_SECONDS, "FIRST_COMPLETED")
            else:
                time.sleep(_TICK_SECONDS)
        except TimeoutError:
            pass
        except TraceBenchError:
            raise
        except Exception as error:
            raise Unreachable(
                f"the cluster was lost ({shorten(str(error), 200)}): run it again to resume"
            ) from None
        return bool(threads)

    def _placement(self) -> tuple[dict[str, Any], int]:
        """Return the Dask options that pick suitable live workers, and how many threads those have."""
        identity = self._client.sync(self._client.scheduler.identity, n_workers=-1, callback_timeout=60)
        workers = identity["workers"]
        on_gpus = {name: each for name, each in workers.items() if each["resources"].get(_GPU)}
        workers = on_gpus if on_gpus and _wants_gpu(self._job) else workers
        placement: dict[str, Any] = {"resources": {_GPU: 1}} if workers is on_gpus else {}
        # Dask gives up on a paused worker only after minutes, and until then would send it more.
        newest = max((each["last_seen"] for each in workers.values()), default=0)
        live = [
            name for name, each in workers.items() if newest - each["last_seen"] < self._job.lease_seconds
        ]
        if len(live) < len(workers):
            placement["workers"] = live
        return placement, sum(workers[name]["nthreads"] for name in live)

    def _collect(self) -> None:
        for future in [each for each in self._submitted if each.done()]:
            del self._submitted[future]
            error = future.exception() if future.status == "error" else None
            if error is None or type(error).__name__ == "KilledWorker":
                self._failures = 0
            elif self._failures + 1 < _MAX_FAILURES:
                self._failures += 1
            elif isinstance(error, TraceBenchError):
                raise error
            else:
                raise Unreachable(f"the workers fail with {error!r}")

    def _submit(self, placement: dict[str, Any], threads: int) -> None:
        size = _BATCH if self._job.order.only_reads else 1
        submitted_count = sum(len(runs) for runs, _ in self._submitted.values())
        claimable = dict(self._queue.claimable(submitted_count + 2 * threads * size))
        for future, (runs, since) in list(self._submitted.items()):
            if time.monotonic() - since > self._job.lease_seconds and not claimable.keys().isdisjoint(runs):
                future.cancel()
                del self._submitted[future]
        submitted = {run for runs, _ in self._submitted.values() for run in runs}
        waiting = [run for run in claimable if run not in submitted]
        size = max(1, min(size, len(waiting) // max(threads, 1)))
        while waiting and len(self._submitted) < 2 * threads:
            # A run that was claimed before may have killed its worker, so send it alone.
            runs = waiting[:1] if any(claimable[run] for run in waiting[:size]) else waiting[:size]
            del waiting[: len(runs)]
            self._pace(len(runs))
            future = self._client.submit(work_remotely, self._job, runs, pure=False, **placement)
            self._submitted[future] = runs, time.monotonic()
