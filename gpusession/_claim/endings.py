"""What a lease has to show when it ends: its figures, its ending, and a sample for ``"auto"``."""

import traceback

from .._boot._gpusession_reports import describe_error
from .._core import lifecycle
from .._core.lifecycle import Ending, Stop, error_line
from .._core.out_of_memory import is_own_out_of_memory
from .._core.sizing import Run
from .._store.jobs import LeaseFigures
from .._store.memory_samples import MemorySample
from .grant import Grant
from .lease import HeldLease


def figures_of(lease: HeldLease) -> LeaseFigures:
    simulated, load = lease.machine.simulated, lease.activity.measured_load()
    return LeaseFigures(
        label=lease.holder.label,
        gpus=[card.index for card in lease.cards],
        uuids=[card.uuid for card in lease.cards],
        budget=lease.budget,
        peak=None if simulated else lease.meter.need(),
        simulated=simulated,
        load=load.share if load else None,
    )


def ran_out_of_memory(error: str, grant: Grant) -> bool:
    """Returns whether the text of an error says that the holder of this grant was too large."""
    is_over_budget = bool(grant.lease and grant.lease.meter.overrun)
    return is_own_out_of_memory(error, at_limit=grant.claim.request.mps or is_over_budget)


def ending_of(error: BaseException | None, grant: Grant | None) -> Ending:
    """Returns the ending of a task or a session, which has raised *error* or else succeeded."""
    if error is None or isinstance(error, GeneratorExit):
        return Ending(0)
    if isinstance(error, KeyboardInterrupt):
        return Ending(stop=Stop.CTRL_C)
    code, reason = 1, error
    if isinstance(error, SystemExit):
        code = exit_code_of(error)
        if code == 0:
            return Ending(0)
        reason = error.__context__ or error  # A program that logs its error exits from the handler.
    return Ending(
        code,
        error=error_line(_as_python_prints(reason)),
        out_of_memory=grant is not None and ran_out_of_memory(describe_error(reason), grant),
    )


def _as_python_prints(error: BaseException) -> str:
    """Returns what would stand at the end of the log, had this error ended a submitted job."""
    if not isinstance(error, SystemExit):
        return "".join(traceback.format_exception_only(error))
    if error.code is None or isinstance(error.code, int):
        return ""
    return str(error.code)


def exit_code_of(exit: SystemExit) -> int:
    """Returns the code with which Python would exit."""
    if exit.code is None:
        return 0
    return exit.code % 256 if isinstance(exit.code, int) else 1


def memory_sample(grant: Grant, ending: Ending, largest_part: int = 0) -> MemorySample | None:
    """Returns what ``mem="auto"`` can learn from an attempt, if it can learn anything.

    *largest_part* is the largest sub-lease that the job has asked for by size, used or not.
    """
    identity, lease = grant.claim.request.identity, grant.lease
    if not lease or not identity or lease.machine.simulated:
        return None
    peak = max(lease.meter.need() or 0, largest_part)
    outcome = lifecycle.outcome_for_sizing(ending)
    if not peak and outcome != "out_of_memory":
        return None
    held = lease.meter.need(with_caches=True)
    return MemorySample(
        identity, Run(outcome, lease.budget, peak, held), lease.activity.measured_load()
    )
