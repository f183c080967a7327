"""Compile the stand-in libraries, once for each version of their sources."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).with_name("src")

# PyTorch finds its own CUDA 13 runtime by RPATH, ahead of any search path, so ours is preloaded.
# It has another name because the real one must still load, to supply the symbols that ours lacks.
PRELOAD = "libstandin-runtime.so"
PRELOAD_12 = "libstandin-runtime-12.so"  # In its place, for builds for CUDA 12.
HOST_PIDS = "libstandin-host-pids.so"
YAMA = "libstandin-yama.so"

# TensorFlow ignores every GPU unless it can open these, though its allocator calls none of them.
_OPENED_ONLY = (
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcudnn.so.9",
    "libcufft.so.11",
    "libcusolver.so.11",
    "libcusparse.so.12",
    # TensorFlow 1.15's.
    *(f"lib{name}.so.10.0" for name in ("cublas", "cufft", "curand", "cusolver", "cusparse")),
    "libcudnn.so.7",
)


def driver(missing=()):
    """A folder with NVML, less the `missing` symbols, and libcuda."""

    def make(folder):
        sources = ["cuda.c", "errors.c", "streams.c", "virtual.c", "visible.c", "state.c"]
        sources.append("checkpoint.c")
        _link(folder / "libcuda.so.1", sources, "cu*")
        _link(folder / "libnvidia-ml.so.1", ["nvml.c", "state.c"], "nvml*", hide=missing)
        _link(folder / HOST_PIDS, ["host_pids.c"], "stat64")
        _link(folder / YAMA, ["yama.c"], "prctl; ptrace")

    return _cached(["driver", *sorted(missing)], make)


def runtime():
    """A folder with the CUDA 12 libraries that TensorFlow opens, and `PRELOAD` for PyTorch."""

    def make(folder):
        _link(folder / "libcudart.so.12", ["runtime.c"], "cuda*", flags=["-DRUNTIME_VERSION=12050"])
        _link(
            folder / "libcudart.so.10.0", ["runtime.c"], "cuda*", flags=["-DRUNTIME_VERSION=10000"]
        )
        sources = ["runtime.c", "loopback.c"]
        _link(folder / PRELOAD, sources, "*cuda*; bind", flags=["-DRUNTIME_VERSION=13000"])
        _link(folder / PRELOAD_12, ["runtime.c"], "*cuda*", flags=["-DRUNTIME_VERSION=12080"])
        for name in _OPENED_ONLY:
            _link(folder / name, ["empty.c"], "cu*")

    return _cached(["runtime"], make)


def _cached(variant, make):
    # The user is part of the key: nobody should have to load code that another user can change.
    digest = hashlib.sha256(repr([variant, os.getuid(), platform.machine()]).encode())
    for source in [Path(__file__), *sorted(_SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    folder = Path(tempfile.gettempdir(), f"gpusession-standin-{digest.hexdigest()[:16]}")
    if folder.is_dir():
        return folder

    # Racing workers each build a draft. The first rename wins, and shows the folder complete.
    draft = Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
    try:
        make(draft)
        for path in [draft, *draft.iterdir()]:
            path.chmod(0o755)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def compiler():
    """Where the machine has none, the nox sessions install Zig's."""
    return ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]


def _link(library, sources, exports, *, hide=(), flags=()):
    script = library.with_name(f"{library.name}.map")
    hidden = "".join(f"{name}; " for name in hide)
    script.write_text(f"{{ global: {exports}; local: {hidden}*; }};")
    command = [*compiler(), "-std=gnu11", "-O1", "-Wall", "-shared", "-fPIC", "-pthread", *flags]
    command += [f"-Wl,-soname,{library.name}", f"-Wl,--version-script={script}"]
    # TensorFlow exports CUDA's names too, and must not catch a library's calls to itself.
    command += ["-Wl,-Bsymbolic"]
    # Unloading would pull the code from under the heartbeat thread.
    command += ["-Wl,-z,nodelete", "-o", library, *(_SOURCES / name for name in sources), "-ldl"]
    subprocess.run(command, check=True)
