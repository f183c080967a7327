"""``status``: reading the machine, and adding what the user's own store knows."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .. import _attention
from .._core import accounting, queue, reasons
from .._core.house_rules import gives_way
from .._core.model import Card, Holder, Lease, Process, Snapshot, Waiter
from .._core.request import describe
from .._core.text import inert
from .._gpu.machine import Machine
from .._gpu.nvml import Unavailable
from .._os import processes
from .._os.native import system
from .._policy.report import report
from .._store import jobs, line_file, queues, unstarted_tasks
from .._store.database import Store
from ..errors import GpuSessionError
from . import GpuStatus, LeaseStatus, Outsider, Status, WaiterStatus


def status() -> Status:
    """Returns every GPU with its leases, and the waiters. It never holds up a claim."""
    machine = open_machine()
    found = replace(shared_status(machine), locked_by=machine.ledger.stuck_holder())
    return _with_own_jobs(found)


def open_machine() -> Machine:
    try:
        return Machine()
    except Unavailable as failure:
        raise failure.error from None


def shared_status(machine: Machine) -> Status:
    """Returns what is the same for every user. It touches neither a store nor the ledger's lock."""
    snapshot, _ = machine.glance(machine.uuids)
    rooms = accounting.rooms(snapshot)
    line, policy = queue.expected_order(snapshot.waiters), machine.policy_file()
    is_any_held_back = any(waiter.is_held_back for waiter in line)
    verdicts = queue.decide(snapshot, machine.gpus.distance) if is_any_held_back else {}
    gpus = [_gpu(card, rooms.get(card.uuid), snapshot) for card in machine.cards]
    return Status(
        tuple(
            _with_load(gpu, machine, card) for gpu, card in zip(gpus, machine.cards, strict=True)
        ),
        tuple(_waiter(waiter, verdicts.get(waiter.id)) for waiter in line),
        machine.simulated,
        machine.ledger.location.path,
        host=socket.gethostname(),
        time=snapshot.now,
        policy=report(policy, snapshot) if policy else None,
    )


def _with_load(gpu: GpuStatus, machine: Machine, card: Card) -> GpuStatus:
    shares = None if gpu.fault else machine.gpus.working(card, time.time() - 1.3)
    return gpu if shares is None else replace(gpu, load=round(min(1.0, sum(shares.values())), 2))


def _with_own_jobs(found: Status) -> Status:
    """Adds what the user's own store knows."""
    try:
        store = Store(timeout=1)
        tasks = unstarted_tasks.total(store.folder)
        if not store.exists():
            return replace(found, queued_tasks=tasks)
        counts = store.read(queues.queued_counts)
        return replace(
            _with_job_ids(found, store, counts),
            queued_jobs=sum(n for queue, n in counts.items() if queue.ledger == found.ledger),
            queued_tasks=tasks,
            stalled=any(queue.ledger == found.ledger for queue in queues.stalled(store)),
            notices=tuple(_attention.notices(store)),
        )
    except (GpuSessionError, OSError):
        return replace(found, queued_jobs=None, queued_tasks=None)


def _with_job_ids(found: Status, store: Store, own_queues: Iterable[queues.Queue]) -> Status:
    # Another user's process in a container may have the same PID as one of ours.
    ids = {(job.pid, job.label): job.id for job in store.read(jobs.with_a_launcher) if job.pid}
    in_line: dict[int, int] = {}
    for own_queue in own_queues:
        in_line |= line_file.read(store.folder, own_queue)
    waiting = store.read(lambda db: jobs.by_ids(db, jobs.states_of(db, in_line.values())))
    labels = {job.id: job.label for job in waiting}
    ids |= {(pid, labels[id]): id for pid, id in in_line.items() if id in labels}

    def with_id(lease: LeaseStatus) -> LeaseStatus:
        parts = tuple(map(with_id, lease.parts))
        return replace(lease, job=ids.get((lease.pid or 0, lease.label)), parts=parts)

    return replace(
        found,
        gpus=tuple(replace(gpu, leases=tuple(map(with_id, gpu.leases))) for gpu in found.gpus),
        queue=tuple(replace(w, job=ids.get((w.pid, w.label))) for w in found.queue),
    )


def _gpu(card: Card, room: accounting.Room | None, snapshot: Snapshot) -> GpuStatus:
    if room is None:
        return GpuStatus(card.index, card.uuid, card.name, fault=card.fault or "it does not answer")
    reading = room.reading
    claims = sorted((t for t in room.tenants if not t.lease.released), key=lambda t: t.lease.since)
    outsiders = [_outsider(p) for p in reading.processes if not p.lease]
    if not reading.itemised or any(t.used is None for t in room.tenants):
        # Their PIDs cannot be told from those of the leases.
        outsiders = [Outsider(None, room.outsiders, "compute" if room.busy else "display")]
    outsiders += [
        _released(t.lease.holder, t.used)
        for t in room.tenants
        if t.lease.released and t.lease.holder
    ]
    closed = (
        reading.mode == "prohibited"
        or room.taken_whole
        or (reading.mode == "exclusive" and (room.busy or room.taken))
    )
    available = 0 if closed else max(0, room.free)
    return GpuStatus(
        card.index,
        card.uuid,
        card.name,
        total=reading.total,
        capacity=room.offer,
        used=reading.used,
        reserved=max(0, min(room.size, room.size - room.free) - reading.used),
        available=available,
        mode=reading.mode,
        leases=(
            *(_lease(t.lease, t.used, room, snapshot) for t in claims),
            *_parked(card, snapshot),
        ),
        outsiders=tuple(o for o in outsiders if o.used != 0),
    )


def _outsider(process: Process) -> Outsider:
    uid = processes.owner(process.pid)
    user = None if uid is None else inert(system.user_name(uid))
    return Outsider(process.pid, process.memory, process.kind, user, _program(process.pid))


def _released(holder: Holder, used: int | None) -> Outsider:
    is_visible = holder.on_host and system.on_host()
    program = _program(holder.pid) if is_visible else None
    return Outsider(holder.pid, used, "released", holder.user, program)


def _program(pid: int) -> str | None:
    """Return a process's name. To read its command line would block while it hangs in a driver."""
    return inert(processes.stat(pid).name) or None


def _lease(
    lease: Lease, used: int | None, room: accounting.Room, snapshot: Snapshot
) -> LeaseStatus:
    uuid = room.reading.card.uuid
    holder: Holder | None = lease.holder
    if holder is None:
        return LeaseStatus(None, None, None, room.size, None, None)
    parts: tuple[LeaseStatus, ...] = ()
    if any(other.parent == lease.id for other in snapshot.leases):
        inner = accounting.rooms(snapshot, lease.id)[uuid].tenants
        parts = tuple(
            _lease(t.lease, t.used, room, snapshot) for t in inner if not t.lease.released
        )
    age, budget = max(0.0, time.time() - lease.since), lease.parts[uuid].budget
    over = None if used is None else used > budget
    strayed = tuple(
        reading.card.index
        for reading in snapshot.readings
        if any(process.strayed_from == lease.id for process in reading.processes)
    )
    is_ruled = snapshot.policy is not None and not lease.parent
    found = LeaseStatus(
        holder.pid,
        holder.user,
        holder.label,
        budget,
        used,
        age,
        parts,
        over,
        strayed=strayed,
        priority=_priority(lease.low),
        can_park=lease.offer is not None,
        load=lease.load.share if lease.load else None,
        working=lease.working,
        paused=lease.paused_for is not None,
        paused_for=lease.paused_for,
        ignores_rules=is_ruled and lease.is_unruled,
        counts_although_low=is_ruled and lease.low and not gives_way(lease, snapshot.now),
    )
    if lease.idle_since is None:
        return found
    kept_out = queue.kept_out_by(lease.id, snapshot.waiters, {uuid: room})
    blocks = tuple(waiter.holder.pid for waiter in kept_out)
    return replace(found, idle_seconds=snapshot.now - lease.idle_since, blocks=blocks)


def _parked(card: Card, snapshot: Snapshot) -> Iterator[LeaseStatus]:
    ids = {lease.id for lease in snapshot.leases if lease.parked}
    for lease in snapshot.leases:
        if lease.parked and lease.holder and card.uuid in lease.parts and lease.parent not in ids:
            yield LeaseStatus(
                lease.holder.pid,
                lease.holder.user,
                lease.holder.label,
                memory=0,
                used=0,
                age=max(0.0, snapshot.now - lease.since),
                priority=_priority(lease.low),
                parked_seconds=max(0.0, snapshot.now - lease.parked.since),
                parked_memory=lease.parked.budget,
            )


def _waiter(waiter: Waiter, verdict: queue.Verdict | None) -> WaiterStatus:
    holder, age = waiter.holder, max(0.0, time.time() - waiter.arrival / 1e9)
    request = describe(waiter.want.awaited, waiter.want.count)
    if waiter.want.returning:
        request += " to come back"
    held_back = None
    if verdict and waiter.is_held_back:
        held_back = reasons.rules_of(verdict.rooms, verdict.fits)
    return WaiterStatus(
        holder.pid,
        holder.user,
        holder.label,
        request,
        age,
        waiter.stopped,
        _priority(waiter.want.low),
        held_back=held_back,
    )


def _priority(low: bool) -> str:
    return "low" if low else "normal"
