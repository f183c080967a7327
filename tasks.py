"""Sets up what it needs in .venv, and runs it. It needs nothing but Python.

python tasks.py demo              a training sweep, on simulated GPUs if there is no real one
python tasks.py test [ARGUMENTS]  the checks and the tests; the arguments are nox's
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"


def cuda_major():
    """The newest CUDA that the driver runs, or None if there is no GPU to use."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000


def cupy_packages(major):
    """CuPy with only the CUDA libraries that the sweep needs, which keeps it under a gigabyte."""
    if major < 12:
        sys.exit("The sweep needs a driver for CUDA 12. Try it with GPUSESSION_SIMULATE=2x24GiB.")
    major = min(major, 13)
    return [f"cupy-cuda{major}x>=14", f"cuda-toolkit[cublas,cudart,nvrtc]=={major}.*"]


def python_with(*packages):
    python = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        if importlib.util.find_spec("ensurepip") is None:
            sys.exit("This Python cannot make environments. On Debian: apt install python3-venv")
        venv.create(VENV, with_pip=True)
    print(f"Installing into {VENV.name}: {' '.join(packages)}", flush=True)
    if subprocess.call([python, "-m", "pip", "install", "--quiet", *packages], cwd=ROOT):
        sys.exit("The installation failed: see pip's message above.")
    return python


def demo():
    env = dict(os.environ, OPENBLAS_NUM_THREADS="1")
    major = None if env.get("GPUSESSION_SIMULATE") else cuda_major()
    if major is None:
        env["GPUSESSION_SIMULATE"] = env.get("GPUSESSION_SIMULATE") or "2x24GiB"
        print(f"Using simulated GPUs ({env['GPUSESSION_SIMULATE']}); the training runs on the CPU.")
    python = sys.executable
    needed = ["gpusession", "pynvml", "numpy", *(["cupy"] if major else [])]
    check = [python, "-c", f"import {', '.join(needed)}"]
    if subprocess.call(check, cwd=ROOT / "examples", stderr=subprocess.DEVNULL):
        python = python_with("--editable", ".", "numpy", *(cupy_packages(major) if major else []))
    sys.stdout.flush()
    return subprocess.call([python, ROOT / "examples" / "sweep.py"], env=env)


def test(arguments):
    return subprocess.call([python_with("nox>=2025.2.9"), "-m", "nox", *arguments], cwd=ROOT)


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("gpusession needs Python 3.10 or later.")
    if sys.argv[1:] == ["demo"]:
        sys.exit(demo())
    sys.exit(test(sys.argv[2:]) if sys.argv[1:2] == ["test"] else __doc__)
