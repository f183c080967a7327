"""The driver, the device list, the cards and the ledger."""

import glob
import os
import platform
import stat
import time
from collections.abc import Sequence
from contextlib import suppress

from .. import __version__, _schedulers
from .._core import accounting, reasons, visibility
from .._core.model import Card, Want
from .._core.sizes import LEAST_BUDGET, WHOLE, show
from .._gpu.machine import Machine
from .._gpu.nvml import Unavailable
from .._ledger import location
from .._parking import checks
from .._store.database import load_sqlite
from ..errors import GpuSessionError
from . import policy
from .report import Report

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SETTINGS = (
    _VISIBLE,
    "CUDA_DEVICE_ORDER",
    "NVIDIA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
)


def examine(report: Report) -> Machine | None:
    """Returns the machine if a job could get a GPU on it."""
    report.facts.append(f"gpusession {__version__} on {platform.platform()}")
    report.facts += [f"{name}={os.environ[name]!r}" for name in _SETTINGS if name in os.environ]
    _sqlite(report)
    try:
        machine = Machine()
    except Unavailable as failure:
        _no_driver(report, failure)
        return None
    if machine.simulated:
        report.facts.append("The GPUs are simulated, so no matrix product is run.")
    else:
        cuda = ".".join(map(str, machine.gpus.driver_cuda() or "?"))
        report.facts.append(f"driver {machine.gpus.driver_version()}, for CUDA up to {cuda}")
    with suppress(GpuSessionError):  # A ledger that cannot be read is reported below.
        policy.examine(report, machine)
    cards = machine.cards if machine.simulated else _visible(report, machine.cards)
    return machine if _ledger(report, machine) and _cards(report, machine, cards) else None


def _sqlite(report: Report) -> None:
    try:
        load_sqlite()
    except GpuSessionError as error:
        evidence = f"{error.problem} Jobs run, but there is no history, queue or learned size."
        report.add("not_gpu_setup", evidence, error.fix, error=False)


def _no_driver(report: Report, failure: Unavailable) -> None:
    if failure.cause == "no_driver" and location.in_container() and not glob.glob("/dev/nvidia*"):
        evidence = f"This is a container, and it has no /dev/nvidia*. {failure.error.problem}"
        fix = "Start it with `--gpus all`, which needs NVIDIA's container toolkit on the host."
        report.add("visibility", evidence, fix, error=True)
    else:
        causes = {"no_access": "visibility", "no_driver": "driver_mismatch"}
        cause = causes.get(failure.cause, failure.cause)
        report.add(cause, failure.error.problem, failure.error.fix, error=True)


def _visible(report: Report, cards: Sequence[Card]) -> Sequence[Card]:
    value = os.environ.get(_VISIBLE)
    try:
        shown = _schedulers.inherited(cards)
    except GpuSessionError as error:
        report.add("visibility", error.problem, error.fix, error=True)
        return ()
    known = ", ".join(map(str, sorted({card.index for card in cards})))
    fix = f"Unset it, or list each GPU once, by UUID or from {known}, with no quotes."
    if no_gpu := _schedulers.device_manager().why_no_gpu():
        report.add("visibility", *no_gpu, error=True)
    elif not cards:
        report.add("visibility", "The driver finds no GPU.", "Check `nvidia-smi -L`.", error=True)
    elif value is None and not shown:
        evidence = "Slurm's or the container's device list leaves no GPU."
        report.add("visibility", evidence, "Check NVIDIA_VISIBLE_DEVICES, or the job.", error=True)
    elif not shown:
        report.add("visibility", f"{_VISIBLE}={value!r} leaves no GPU visible.", fix, error=True)
    elif value is not None and len(shown) < len(value.strip(", ").split(",")):
        evidence = f"CUDA reads only the first {len(shown)} of {_VISIBLE}={value!r}."
        report.add("visibility", evidence, fix, error=False)
    if shown and value and visibility.uses_indices(value):
        indices = [str(card.index) for card in shown]
        if indices != [entry.strip() for entry in value.split(",")][: len(indices)]:
            evidence = f"{_VISIBLE}={value!r} means GPU {','.join(indices)} of nvidia-smi."
            report.add("visibility", evidence, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID.", error=False)
    return shown


def _ledger(report: Report, machine: Machine) -> bool:
    place = machine.ledger.location
    try:
        machine.ledger.locked(lambda folder: None, deadline=time.monotonic() + 2)
    except GpuSessionError as error:
        report.add("gpu_contention", error.problem, error.fix, error=True)
        return False
    mode = stat.S_IMODE(os.stat(place.path).st_mode)
    report.facts.append(f"ledger {place.path}, mode {mode:04o}")
    if mode & 0o070 != 0o070:
        evidence = f"The ledger {place.path} has mode {mode:04o}, so other users cannot claim."
        report.add("gpu_contention", evidence, f"chmod 0777 {place.path}", error=False)
    if owner := location.private_owner(place):
        evidence = f"The ledger {place.path} is private to {owner}: others do not see its leases."
        report.add("gpu_contention", evidence, "Mount or name a shared folder.", error=False)
    return True


def _cards(report: Report, machine: Machine, visible: Sequence[Card]) -> bool:
    rooms = accounting.rooms(machine.glance(machine.uuids)[0])
    usable = [c for c in visible if c.uuid in rooms and rooms[c.uuid].reading.mode != "prohibited"]
    for card in machine.cards:
        room, title = rooms.get(card.uuid), f"GPU {card.index}"
        if room is None:
            evidence = f"{title} cannot be used: {card.fault or 'it does not answer'}."
            fix = "Look for Xid errors in `dmesg`; it may need a reboot."
            report.add("machine_fault", evidence, fix, error=not usable)
            continue
        mode, capability = room.reading.mode, ".".join(map(str, card.capability or "?"))
        holders = reasons.reason(room, "in_use", Want(WHOLE, 1, ())).detail
        state = holders if room.tenants or room.busy else "idle"
        report.facts.append(
            f"{title}: {card.name}, capability {capability}, {mode}, "
            f"{show(max(0, room.free))} of {show(room.size)} free, {state}"
        )
        if card not in visible:
            continue
        why_not = checks.of_machine(machine, card)
        report.facts.append(
            f"{title} " + (f"cannot park: {why_not}" if why_not else "can park jobs")
        )
        if mode == "prohibited":
            fix = f"An administrator can allow it: nvidia-smi -i {card.index} -c DEFAULT"
            report.add("exclusive_mode", f"{title} is PROHIBITED.", fix, error=not usable)
        elif mode == "exclusive" and (room.taken or room.busy):
            evidence = f"{title} takes one process at a time, and is {holders}."
            report.add(
                "exclusive_mode", evidence, "Wait with acquire(), or use another.", error=False
            )
        elif room.size - room.outsiders < LEAST_BUDGET:
            fix = (
                "A job that starts here fails in cuBLAS. Wait with acquire(), or end what holds it."
            )
            report.add(
                "gpu_contention", f"{title} is full: {holders}.", fix, error=len(usable) == 1
            )
    return bool(usable)
