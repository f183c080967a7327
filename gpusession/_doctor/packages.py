"""An environment's frameworks against each card, and packages that clash."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._boot import _gpusession_builds as builds
from .._gpu.machine import Machine
from .._launch.probe import Probe
from ..errors import InvalidRequestError
from .report import Report

#: Packages that match one of these install into the same folder, and overwrite each other.
_RIVALS = (
    r"cupy(_cuda\w+)?",
    r"tensorflow(_cpu|_gpu)?|tf_nightly",
    r"onnxruntime(_gpu)?",
    r"jax_cuda\d+_plugin",
    r"nvidia_cudnn(_cu\d+)?",
    r"nvidia_nccl(_cu\d+)?",
)


def examine(
    report: Report, python: str, machine: Machine | None, timeout: float
) -> list[dict[str, Any]]:
    """Gives the builds that are worth a trial."""
    try:
        answer = Probe(python).result(timeout)
    except OSError as error:
        problem = f"--python {python!r} cannot be run: {error.strerror}."
        raise InvalidRequestError(problem, fix="Give the path of a Python interpreter.") from error
    if answer.python is None:
        problem = f"--python {python!r} did not answer as a Python would."
        raise InvalidRequestError(
            problem, fix="Give the path of a Python interpreter, 2.7 or later."
        )
    report.facts.append(f"Python {answer.python} at {python}")
    _clashes(report, installed(answer.path))
    found = [answer.build(name) for name in answer.sites]
    if not found:
        report.facts.append(f"None of {', '.join(builds.TITLES.values())} is installed there.")
    return [build for build in found if _suits(report, build, machine, answer.path)]


def installed(folders: Iterable[str]) -> dict[str, str]:
    """Versions by package name, with underscores."""
    versions: dict[str, str] = {}
    for folder in folders:
        with suppress(OSError):
            for entry in os.listdir(folder):
                if match := re.fullmatch(r"(\w+)-([^-]+)\.dist-info", entry):
                    versions.setdefault(match[1].lower(), match[2])
    return versions


def _clashes(report: Report, versions: dict[str, str]) -> None:
    for pattern in _RIVALS:
        rivals = [f"{name} {versions[name]}" for name in versions if re.fullmatch(pattern, name)]
        if len(rivals) > 1:
            evidence = (
                f"{' and '.join(sorted(rivals))} are installed together, and overwrite each other."
            )
            report.add(
                "library_mismatch", evidence, "Uninstall them all, then install one.", error=False
            )
    for name, version in versions.items():
        if re.fullmatch(r"jax_cuda\d+_(plugin|pjrt)", name) and version != versions.get(
            "jaxlib", version
        ):
            evidence = f"{name} is {version}, but jaxlib is {versions['jaxlib']}."
            report.add("library_mismatch", evidence, "Install both at one version.", error=False)


def _suits(
    report: Report, build: dict[str, Any], machine: Machine | None, path: Iterable[str]
) -> bool:
    report.facts.append(f"{builds.describe(build)} in {build['site']}")
    plain_jax = build["name"] == "jax" and not any(
        "cuda" in name + version for name, version in installed(path).items() if "jax" in name
    )
    if build["gpu"] is False or plain_jax:
        evidence = f"{builds.describe(build)} has no CUDA support."
        report.add(
            "library_mismatch", evidence, "To use the GPU, install a CUDA build.", error=False
        )
        return False
    if machine is None:
        return False
    cuda = machine.gpus.driver_cuda()
    verdicts = [builds.judge(build, card.name, card.capability, cuda) for card in machine.cards]
    usable = any(not (verdict and verdict[0]) for verdict in verdicts)
    for _, cause, problem, fix in filter(None, verdicts):
        report.add(cause, f"{problem}.", fix, error=not usable)
    return usable
