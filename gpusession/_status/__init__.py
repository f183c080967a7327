"""What ``status`` returns, and how that is put into words. `reading` fills it in."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from .._core.durations import show_duration
from .._core.sizes import show
from .._core.text import Table
from .._policy.report import PolicyStatus, lines


@dataclass(frozen=True)
class LeaseStatus:
    #: These three are None if the lease's entry cannot be read.
    pid: int | None
    user: str | None
    label: str | None
    memory: int
    used: int | None
    #: Seconds since the grant.
    age: float | None
    #: The sub-leases of its children, which are counted within it.
    parts: tuple[LeaseStatus, ...] = ()
    #: Whether it uses more than its budget.
    over: bool | None = None
    #: For how long it has run nothing on the GPU. None unless it is known to be idle.
    idle_seconds: float | None = None
    #: The PIDs of the waiters that it keeps out while it is idle.
    blocks: tuple[int, ...] = ()
    #: The indices of the GPUs outside the lease that its processes have strayed to.
    strayed: tuple[int, ...] = ()
    priority: str = "normal"
    #: Whether it would be parked to let a waiter in.
    can_park: bool = False
    #: For how long it has been parked, and the budget that it will take again. Its `memory` is 0.
    parked_seconds: float | None = None
    parked_memory: int | None = None
    #: Its id in your history, if it is one of your own jobs.
    job: int | None = None
    #: The share of its time in which it keeps a GPU working, when it has that GPU to itself.
    load: float | None = None
    #: Whether it is working now, whether it is paused, and if so for whom.
    working: bool | None = None
    paused: bool = False
    paused_for: str | None = None
    #: While there are house rules: whether an earlier release, which ignores them, has granted it;
    #: and whether it is low but counts towards its user's limit, since it cannot be parked.
    ignores_rules: bool = False
    counts_although_low: bool = False


@dataclass(frozen=True)
class Outsider:
    """A process that holds memory and no lease."""

    pid: int | None
    used: int | None
    #: "compute", "display", "service", or "released" for what is left of a session.
    kind: str
    #: Whose process it is, and its name. None where the system does not tell.
    user: str | None = None
    program: str | None = None


@dataclass(frozen=True)
class GpuStatus:
    index: int
    uuid: str
    name: str
    total: int | None = None
    used: int | None = None
    #: Promised to leases and not yet used.
    reserved: int | None = None
    #: What a new lease could have.
    available: int | None = None
    mode: str | None = None
    leases: tuple[LeaseStatus, ...] = ()
    outsiders: tuple[Outsider, ...] = ()
    #: Why it cannot be used.
    fault: str | None = None
    #: All that leases can have: its memory, less the driver's reserve and the display's.
    capacity: int | None = None
    #: The share of the last second in which it was working.
    load: float | None = None


@dataclass(frozen=True)
class WaiterStatus:
    pid: int
    user: str
    label: str | None
    request: str
    age: float
    stopped: bool
    priority: str = "normal"
    #: Its id in your history, if it is one of your own submitted jobs.
    job: int | None = None
    #: Why a rule keeps it waiting, if one does. It then reserves nothing.
    held_back: str | None = None


@dataclass(frozen=True, repr=False)
class Status:
    """Sizes are bytes, and what is not known is None."""

    gpus: tuple[GpuStatus, ...]
    #: In the order in which they can expect to be served.
    queue: tuple[WaiterStatus, ...]
    simulated: bool
    ledger: str
    #: A process that is stopped or hung inside the ledger's lock, and so holds up every grant.
    locked_by: str | None = None
    #: Your own submitted jobs, and your executors' tasks, that have yet to start.
    queued_jobs: int | None = 0
    queued_tasks: int | None = 0
    #: Whether some of those jobs have lost their runner.
    stalled: bool = False
    #: What needs you, such as a parked job whose launcher has died, with the command that mends it.
    notices: tuple[str, ...] = ()
    #: The machine's name, and the Unix time at which it was looked at.
    host: str | None = None
    time: float | None = field(default=None, compare=False)
    #: The house rules, if there is a file of them.
    policy: PolicyStatus | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the same as plain dictionaries and lists."""
        return asdict(self, dict_factory=_with_lists)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())

    def _tables(self) -> list[Table]:
        gpus = [
            (g.index, g.fault or g.name, *map(amount, (g.used, g.reserved, g.available)))
            for g in self.gpus
        ]
        leases = [
            (
                g.index,
                e.user,
                e.label,
                e.pid,
                show_duration(e.age),
                f"{amount(e.used)} (over)" if e.over else amount(e.used),
                "parked" if e.parked_seconds is not None else amount(e.memory),
                remarks(e),
            )
            for g in self.gpus
            for e in g.leases
        ]
        outsiders = [
            (g.index, o.user, o.program, o.pid, amount(o.used), o.kind)
            for g in self.gpus
            for o in g.outsiders
        ]
        waiters = [(w.user, w.label, w.pid, show_duration(w.age), w.request) for w in self.queue]
        tables = [
            Table("GPUs", ("GPU", "name", "used", "reserved", "free"), gpus),
            Table("Leases", ("GPU", "user", "label", "pid", "age", "used", "budget", ""), leases),
            Table("Without a lease", ("GPU", "user", "program", "pid", "used", "kind"), outsiders),
            Table("Queue", ("user", "label", "pid", "age", "request"), waiters),
        ]
        notices = [Table(text, (), ()) for text in [*rules(self), *backlog(self), *warnings(self)]]
        return [table for table in tables if table.rows] + notices


def remarks(lease: LeaseStatus) -> str:
    found = ["low priority"] if lease.priority == "low" else []
    if lease.parked_seconds is not None:
        away = show_duration(lease.parked_seconds)
        found.append(f"parked for {away}, and needs {amount(lease.parked_memory)} to come back")
    if lease.load is not None:
        found.append(f"load {lease.load:.0%}")
    if lease.paused:
        found.append(f"paused for {lease.paused_for}")
    if lease.ignores_rules:
        found.append("of an earlier release, which ignores the house rules")
    if lease.counts_although_low:
        found.append("cannot be parked, so the house rules count it")
    if lease.can_park:
        found.append("can be parked")
    if lease.idle_seconds is not None:
        found.append(f"idle for {show_duration(lease.idle_seconds)}")
    if lease.blocks:
        more = f" and {len(lease.blocks) - 3} more" if len(lease.blocks) > 3 else ""
        found.append(f"blocks pid {', '.join(map(str, lease.blocks[:3]))}{more}")
    if lease.strayed:
        found.append(f"has strayed to GPU {','.join(map(str, lease.strayed))}")
    return "; ".join(found)


def warnings(machine: Status) -> list[str]:
    found = [] if machine.gpus else ["The NVIDIA driver finds no GPU. Check `nvidia-smi`."]
    if machine.locked_by:
        found.append(
            f"Nothing can be granted, since {machine.locked_by} keeps the ledger's lock. It is "
            "stopped or hung: resume or end it."
        )
    if machine.policy and machine.policy.problem:
        found.append(machine.policy.problem)
    return [*found, *machine.notices]


def rules(machine: Status) -> list[str]:
    return lines(machine.policy) if machine.policy else []


def backlog(machine: Status) -> list[str]:
    counts = {"submitted job": machine.queued_jobs, "Executor task": machine.queued_tasks}
    parts = [f"1 {noun}" if n == 1 else f"{n} {noun}s" for noun, n in counts.items() if n]
    return [f"You have {' and '.join(parts)} still to start."] if parts else []


def amount(nbytes: int | None) -> str:
    return "?" if nbytes is None else show(nbytes)


def _with_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields}
