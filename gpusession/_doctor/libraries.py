"""The CUDA libraries that a framework really loaded, against those that it expects."""

import glob
import os
import re
from collections.abc import Sequence
from typing import Any

from .._boot import _gpusession_builds as builds
from .._boot._gpusession_probe import LIBRARY
from .._launch.probe import Probe
from .packages import installed
from .report import Report

_TITLES = {"cublas": "cuBLAS", "cublasLt": "cuBLASLt", "cudnn": "cuDNN", "cudart": "CUDA runtime"}
_PACKAGES = {"cublas": "cublas", "cublasLt": "cublas", "cudnn": "cudnn", "cudart": "cuda_runtime"}


def examine(
    report: Report,
    python: str,
    build: dict[str, Any],
    loaded: Sequence[Sequence[Any]],
    *,
    failed: bool,
) -> bool:
    """Whether a library is to blame."""
    title, before = builds.TITLES[build["name"]], len(report.findings)
    for kind, path, version in loaded:
        expected, source = _expected(build, kind)
        seen = f"{title} loaded {_TITLES[kind]} {version or 'of unknown version'} from {path}"
        expects = f"; it expects {expected}, {source}" if expected else ""
        report.facts.append(seen + expects)
        own = _is_inside(path, build["site"])
        if (
            not own
            and expected
            and (_differs(version, expected) if version else failed and _shipped(build, path))
        ):
            report.add("library_mismatch", f"{seen}{expects}.", _fix(path), error=failed)
    # One that could not even be loaded leaves no trace in the process. One that was passed over
    # this time can still be picked up by an extension, or by a library that is imported first.
    seen_paths = {path for _, path, _ in loaded}
    rivals = [
        path
        for path in _on_the_search_path()
        if _shipped(build, path)
        and not _is_inside(path, build["site"])
        and os.path.realpath(path) not in seen_paths
    ]
    found = Probe(python, "--load", *rivals).result(30).libraries if rivals else ()
    for kind, path, version in found:
        expected, source = _expected(build, kind)
        if (
            expected
            and version
            and _differs(version, expected)
            and not _is_inside(path, build["site"])
        ):
            evidence = (
                f"{_TITLES[kind]} {version} from {path} is first on the library path, and can hide "
                f"{title}'s own {expected}, {source}."
            )
            report.add("library_mismatch", evidence, _fix(path), error=failed)
    return any(finding.severity == "error" for finding in report.findings[before:])


def _expected(build: dict[str, Any], kind: str) -> tuple[str | None, str]:
    major = (build["cuda"] or [None])[0]
    versions, stem = installed([build["site"]]), f"nvidia_{_PACKAGES[kind]}"
    for name in (f"{stem}_cu{major}", *([stem] if not major or major >= 13 else [])):
        if name in versions:
            return versions[name], f"from the package {name.replace('_', '-')}"
    if kind == "cudnn" or not major:
        return None, ""
    return ".".join(map(str, build["cuda"])), "or later, from the CUDA that it was built with"


def _differs(version: str, expected: str) -> bool:
    """Another major version, or an older one. A newer minor version is compatible."""
    have, want = ([int(n) for n in re.findall(r"\d+", text)[:2]] for text in (version, expected))
    return have[:1] != want[:1] or have < want


def _shipped(build: dict[str, Any], path: str) -> bool:
    """Whether the environment has its own copy of this library."""
    name = re.sub(r"(\.so\.\d+).*", r"\1", os.path.basename(path))
    site = glob.escape(build["site"])
    return any(glob.glob(f"{site}/{folder}/lib/{name}") for folder in ("nvidia/*", "torch"))


def _is_inside(path: str, folder: str) -> bool:
    return os.path.realpath(path).startswith(os.path.realpath(folder) + os.sep)


def _on_the_search_path() -> list[str]:
    paths = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        paths += sorted(glob.glob(f"{glob.escape(folder)}/lib*.so.*"))
    return [path for path in paths if re.fullmatch(LIBRARY + r"\.\d+", os.path.basename(path))]


def _fix(path: str) -> str:
    folder = os.path.dirname(path)
    for name in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
        entries = os.environ.get(name, "").replace(" ", ":").split(":")
        if any(os.path.realpath(entry) in (path, folder) for entry in entries if entry):
            return f"Take {folder} out of {name}."
    return f"Put the expected version on LD_LIBRARY_PATH, ahead of {folder}."
