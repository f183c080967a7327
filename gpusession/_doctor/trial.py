"""A real matrix product, under a small lease and in a process of its own."""

from typing import Any

from .._boot import _gpusession_builds as builds
from .._claim.caller import Caller
from .._claim.notice import Notice
from .._core.request import parse_request
from .._core.text import inert
from .._explain import explain
from .._launch.probe import Probe, ProbeResult
from .._session import open_session
from ..errors import AcquireTimeoutError, GpuSessionError, IncompatibleError
from . import libraries
from .report import Report

_RIGHT = 256  # Every entry of the product of two such matrices of ones.


def run(report: Report, python: str, build: dict[str, Any], timeout: float) -> None:
    title = builds.TITLES[build["name"]]
    request = parse_request("1536MiB", timeout=1, label="gpusession doctor")
    try:
        with open_session(request._replace(builds=(build,)), Caller(Notice(silent=True))) as dev:
            answer = Probe(python, build["name"]).result(timeout)
    except GpuSessionError as error:
        causes = {reason.cause for reason in error.reasons}
        cause = "exclusive_mode" if causes == {"exclusive"} else "gpu_contention"
        cause = "arch_mismatch" if isinstance(error, IncompatibleError) else cause
        evidence = " ".join(["No matrix product was run.", error.problem, *map(str, error.reasons)])
        busy = isinstance(error, AcquireTimeoutError)
        report.add(
            cause,
            evidence,
            "Run this again when there is room." if busy else error.fix,
            error=not busy,
        )
        return

    worked = answer.result == _RIGHT
    blamed = libraries.examine(report, python, build, answer.libraries, failed=not worked)
    if worked:
        report.facts.append(f"{title}: the matrix product on GPU {dev.index} is right")
    elif answer.code is None:
        fix = (
            "A first run may be compiling kernels: try a longer --timeout. If `nvidia-smi` hangs "
            "too, the driver is stuck."
        )
        evidence = f"{title} did not finish a matrix product within {timeout:g} s."
        report.add("library_mismatch", evidence, fix, error=True)
    else:
        cause, fix = "library_mismatch", f"Install {title} again, in a new environment."
        if blamed:
            fix = "Mend the library named above, and run this again."
        elif likeliest := explain(answer.output)[:1]:
            cause, fix = likeliest[0].cause, likeliest[0].fix
        report.add(
            cause, f"{title}'s matrix product on GPU {dev.index} {_how(answer)}", fix, error=True
        )


def _how(answer: ProbeResult) -> str:
    if answer.result is not None:
        return f"gave {answer.result}, not {_RIGHT}."
    lines = answer.output.splitlines()
    last = next((line for line in reversed(lines) if "Error" in line), lines[-1] if lines else "")
    if answer.code and answer.code < 0 and "Error" not in last:
        return f"crashed with signal {-answer.code}."
    return f"failed with exit code {answer.code}: {inert(last.strip())}"
