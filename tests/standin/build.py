"""Compile the stand-in libraries, once for each version of their sources."""

import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).with_name("src")


def driver(missing=()):
    """A folder with NVML, less the `missing` symbols, and libcuda."""

    def make(folder):
        _link(folder / "libcuda.so.1", ["cuda.c", "visible.c", "state.c"], "cu*")
        _link(folder / "libnvidia-ml.so.1", ["nvml.c", "state.c"], "nvml*", hide=missing)

    return _cached(["driver", *sorted(missing)], make)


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


def _link(library, sources, exports, *, hide=()):
    script = library.with_name(f"{library.name}.map")
    hidden = "".join(f"{name}; " for name in hide)
    script.write_text(f"{{ global: {exports}; local: {hidden}*; }};")
    command = ["cc", "-std=gnu11", "-O1", "-Wall", "-shared", "-fPIC", "-pthread"]
    command += [f"-Wl,-soname,{library.name}", f"-Wl,--version-script={script}"]
    # Unloading would pull the code from under the heartbeat thread.
    command += ["-Wl,-z,nodelete", "-o", library, *(_SOURCES / name for name in sources), "-ldl"]
    subprocess.run(command, check=True)
