"""Runs pushes and rollbacks serially, and retains the results of the latest."""

import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from prometheus_client import Counter, Gauge

from semlink.errors import BusyError, NotFoundError, UnavailableError, sanitize_error
from semlink.schemas.basestation import AirtimeReport, DeliveryReport, PushJob, PushParameters, PushProgress
from semlink.serving.lifecycle import trim_heap
from semlink.serving.telemetry import log_event
from semlink_basestation.deployments import DeploymentResult
from semlink_basestation.downlink import ProgressCallback

type JobFunction = Callable[[str, ProgressCallback], DeploymentResult]

_MAX_RETAINED_JOBS = 1000
_MAX_QUEUE_SIZE = 16
_COMPLETED_JOBS = Counter("semlink_pushes", "Completed pushes and rollbacks.", ["state"])
_RUNNING_JOBS = Gauge("semlink_pushes_running", "Queued and running pushes and rollbacks.")


class JobQueue:
    def __init__(self) -> None:
        self._jobs: dict[str, PushJob] = {}
        self._executor = ThreadPoolExecutor(1)
        _RUNNING_JOBS.set_function(self._count_running_jobs)

    def submit_job(self, parameters: PushParameters, request_id: str, function: JobFunction) -> PushJob:
        """Queue `function`, which takes the job's id and a progress callback, and return the job."""
        if self._count_running_jobs() >= _MAX_QUEUE_SIZE:
            raise BusyError(f"the base station has {_MAX_QUEUE_SIZE} pushes queued: retry shortly", 5)
        job_id = uuid.uuid4().hex
        job = cast(PushJob, {"id": job_id, "state": "running", **parameters})
        self._jobs[job_id] = job
        for expired_id in list(self._jobs)[:-_MAX_RETAINED_JOBS]:
            self._jobs.pop(expired_id, None)
        self._executor.submit(self._run_job, job, request_id, function)
        return job

    def get_job(self, job_id: str) -> PushJob:
        if job_id not in self._jobs:
            raise NotFoundError(
                f"unknown push: the base station retains the last {_MAX_RETAINED_JOBS} since its start",
                code="unknown_push",
            )
        return self._jobs[job_id]

    def close(self) -> None:
        """Wait for the running job and cancel queued jobs."""
        self._executor.shutdown(cancel_futures=True)

    def _count_running_jobs(self) -> int:
        return sum(job["state"] == "running" for job in list(self._jobs.values()))

    def _run_job(self, job: PushJob, request_id: str, function: JobFunction) -> None:
        def record_progress(progress: PushProgress) -> None:
            self._jobs[job["id"]] = {**job, "progress": progress}

        try:
            result = function(job["id"], record_progress)
        except Exception as error:
            result = DeploymentResult(errors=[sanitize_error(error, "base station")])
        completed_job = _complete_job(job, result)
        self._jobs[job["id"]] = completed_job
        _COMPLETED_JOBS.labels(completed_job["state"]).inc()
        log_event("push", request_id, completed_job.get("status", 200), push=job["id"], component=job.get("component"))
        trim_heap()


def _complete_job(job: PushJob, result: DeploymentResult) -> PushJob:
    completed_job: PushJob = {
        **job,
        "state": "served",
        "deliveries": result.deliveries,
        "away": result.offline_receivers,
        "airtime_s": _compute_airtime(result.deliveries),
    }
    if result.errors:
        details = [str(error) for error in result.errors]
        details += [f"{delivery['receiver']} installed the change" for delivery in result.deliveries]
        details += [f"{name} will install it when it reconnects" for name in result.offline_receivers]
        error = result.errors[0].with_message("; ".join(details))
        return {**completed_job, "state": "failed", "status": error.status, **error.to_payload()}
    if not result.deliveries:
        names = " and ".join(result.offline_receivers)
        error = UnavailableError(f"the receiver {names} is down: the change is stored, and is made when it is back")
        return {**completed_job, "state": "waiting", "status": error.status, **error.to_payload()}
    return completed_job


def _compute_airtime(deliveries: list[DeliveryReport]) -> AirtimeReport:
    # A broadcast would send the components once, with the slowest receiver's MCS, and each manifest separately.
    component_s = max((delivery["airtime_s"] - delivery["manifest_airtime_s"] for delivery in deliveries), default=0)
    return {
        "one_by_one": sum(delivery["airtime_s"] for delivery in deliveries),
        "broadcast": component_s + sum(delivery["manifest_airtime_s"] for delivery in deliveries),
    }
