"""Spoils some of the stand-in's answers on their way out of ``pynvml``."""

import functools
import types

import pynvml

MISSING, FAILS = "<missing>", "<fails>"
#: No count, size, version or identifier can be any of these.
VALUES = [MISSING, FAILS, None, "N/A", b"\xff", "\x1b[2J", -1, 2**64 - 1, 1.5, [], [None], True]
_MEMORY, _PROCESS = ("total", "reserved", "used", "free"), ("pid", "usedGpuMemory")
_QUERIES = {
    "SystemGetDriverVersion": (),
    "SystemGetCudaDriverVersion": (),
    "SystemGetCudaDriverVersion_v2": (),
    "DeviceGetCount": (),
    "DeviceGetUUID": (),
    "DeviceGetName": (),
    "DeviceGetPciInfo": ("domain", "bus", "device"),
    "DeviceGetCudaComputeCapability": (),
    "DeviceGetComputeMode": (),
    "DeviceGetDisplayActive": (),
    "DeviceGetPersistenceMode": (),
    "DeviceGetMigMode": (),
    "DeviceGetNumaNodeId": (),
    "DeviceGetP2PStatus": (),
    "DeviceGetTopologyCommonAncestor": (),
    "DeviceGetMemoryInfo": _MEMORY,
    "DeviceGetComputeRunningProcesses_v3": _PROCESS,
    "DeviceGetComputeRunningProcesses_v2": _PROCESS,
    "DeviceGetGraphicsRunningProcesses_v3": _PROCESS,
}
#: A query and one field of its answer, or None for the whole answer.
PLACES = [(query, field) for query, fields in _QUERIES.items() for field in (None, *fields)]


def spoil(query, field, value):
    original = getattr(pynvml, f"nvml{query}")

    @functools.wraps(original)
    def spoiled(*arguments):
        if value == FAILS:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return _with(original(*arguments), field, value) if field else value

    setattr(pynvml, f"nvml{query}", spoiled)


def _with(answer, field, value):
    if isinstance(answer, list):
        return [_with(entry, field, value) for entry in answer]
    names = {name for fields in _QUERIES.values() for name in fields} - {field}
    kept = {name: getattr(answer, name) for name in names if hasattr(answer, name)}
    return types.SimpleNamespace(**kept | ({} if value == MISSING else {field: value}))
