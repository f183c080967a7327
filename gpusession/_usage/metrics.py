"""One status as Prometheus metrics. All are gauges, which no restart or second monitor upsets."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from .._status import GpuStatus, Status
from .sample import Holding, bytes_by_user, user_name

_GPU, _USER = ("gpu", "uuid"), ("user",)
#: Each metric's name after ``gpusession_``, with its labels and its help.
_METRICS = {
    "up": ((), "Whether the driver and the ledger could be read."),
    "sample_timestamp_seconds": ((), "Unix time of the latest sample."),
    "gpu_up": (_GPU, "Whether the GPU answers."),
    "gpu_capacity_bytes": (_GPU, "Memory that leases can have in all."),
    "gpu_used_bytes": (_GPU, "Memory in use."),
    "gpu_available_bytes": (_GPU, "Memory that a new lease could have."),
    "gpu_load_ratio": (_GPU, "Share of the last second in which the GPU was working."),
    "leases": (_GPU + _USER, "Leases that hold memory."),
    "paused_leases": (_GPU + _USER, "Leases that hold memory and are paused."),
    "parked_leases": (_GPU + _USER, "Leases whose memory is on the host."),
    "leased_bytes": (_GPU + _USER, "Memory that leases hold."),
    "leased_used_bytes": (_GPU + _USER, "Memory that leases use."),
    "leased_idle_bytes": (_GPU + _USER, "Memory that idle leases hold."),
    "unleased_bytes": (_GPU + _USER, "Memory held without a lease."),
    "waiters": (_USER, "Requests in the line."),
    "longest_wait_seconds": (_USER, "Age of the oldest request in the line."),
}

_Gauges = Mapping[str, Gauge]


def metrics_of(status: Status | None, now: float) -> bytes:
    """Return the text for node-exporter. *status* is None if the machine could not be read.

    What is not known has no series, rather than a zero.
    """
    registry = CollectorRegistry()
    gauges = {
        name: Gauge(name, help, labels, namespace="gpusession", registry=registry)
        for name, (labels, help) in _METRICS.items()
    }
    gauges["up"].set(status is not None)
    gauges["sample_timestamp_seconds"].set(now)
    if status is not None:
        for gpu in status.gpus:
            _set_gpu(gauges, gpu)
        _set_waiters(gauges, status)
    return generate_latest(registry)


def _set_gpu(gauges: _Gauges, gpu: GpuStatus) -> None:
    figures = {
        "gpu_up": gpu.fault is None,
        "gpu_capacity_bytes": gpu.capacity,
        "gpu_used_bytes": gpu.used,
        "gpu_available_bytes": gpu.available,
        "gpu_load_ratio": gpu.load,
    }
    _set_known(gauges, figures, gpu.index, gpu.uuid)
    holdings = bytes_by_user(gpu)
    holding_leases = [lease for lease in gpu.leases if lease.parked_seconds is None]
    leases = Counter(user_name(lease.user) for lease in holding_leases)
    parked = Counter(user_name(lease.user) for lease in gpu.leases) - leases
    paused = Counter(user_name(lease.user) for lease in holding_leases if lease.paused)
    unmeasured = {user_name(lease.user) for lease in holding_leases if lease.used is None}
    for user in sorted({*holdings, *parked}):
        holding = holdings.get(user, Holding())
        users_figures = {
            "leases": leases[user],
            "paused_leases": paused[user],
            "parked_leases": parked[user],
            "leased_bytes": holding.leased,
            "leased_used_bytes": None if user in unmeasured else holding.used,
            "leased_idle_bytes": holding.idle,
            "unleased_bytes": holding.unleased,
        }
        _set_known(gauges, users_figures, gpu.index, gpu.uuid, user)


def _set_waiters(gauges: _Gauges, status: Status) -> None:
    ages = defaultdict(list)
    for waiter in status.queue:
        if not waiter.stopped:
            ages[user_name(waiter.user)].append(waiter.age)
    for user, found in ages.items():
        _set_known(gauges, {"waiters": len(found), "longest_wait_seconds": max(found)}, user)


def _set_known(gauges: _Gauges, figures: Mapping[str, float | None], *labels: object) -> None:
    for name, value in figures.items():
        if value is not None:
            gauges[name].labels(*labels).set(value)
