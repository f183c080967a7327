"""Run as a script by any Python from 2.7 on, to report on its environment.

With no argument it says where the frameworks are. With a framework's name it runs a matrix product,
and lists the CUDA libraries that were really loaded; ``--load`` lists given ones.
Each report is one marked line of JSON.
"""

import json
import os
import re
import sys

MYPY = False
if MYPY:
    from typing import Any, Optional

MARK = "gpusession-report "
LIBRARY = r"lib(cublas|cublasLt|cudnn|cudart)(?:-\w+)?\.so"

# Each leaves one entry of the product in `result`, and raises if it ran anywhere but on the GPU.
_PRODUCTS = {
    "torch": """
a = torch.ones(256, 256, device="cuda")
result = float(torch.mm(a, a)[0, 0])
torch.backends.cudnn.version()
""",
    "cupy": """
a = cupy.ones((256, 256), "float32")
result = float(a.dot(a)[0, 0])
""",
    "jax": """
a = jax.device_put(jax.numpy.ones((256, 256)), jax.devices("gpu")[0])
result = float(jax.numpy.dot(a, a)[0, 0])
""",
    "tensorflow": """
v1 = getattr(tensorflow.compat, "v1", tensorflow)
with v1.Graph().as_default():
    with v1.device("/GPU:0"):
        a = v1.placeholder("float32", [256, 256])
        product = v1.matmul(a, a)
    session = v1.Session(config=v1.ConfigProto(allow_soft_placement=False))
    list_libraries()  # It loads them only now.
    result = float(session.run(product, {a: [[1] * 256] * 256})[0, 0])
""",
}


def _report(**fields):
    # type: (**Any) -> None
    sys.stdout.write("\n" + MARK + json.dumps(fields) + "\n")
    sys.stdout.flush()


def _survey(builds):
    # type: (Any) -> None
    folders = [folder for folder in sys.path if os.path.isdir(folder)]
    sites = {}
    for name in _PRODUCTS:
        for folder in reversed(folders):
            if os.path.exists(os.path.join(folder, name, "__init__.py")):
                sites[name] = folder
    _report(python=sys.version.split()[0], sites=sites, path=folders, driver=builds.own_driver())


def _version(kind, path):
    # type: (str, str) -> Optional[str]
    """As the library itself gives it, since file names often carry only the major version."""
    import ctypes

    try:
        library, value = ctypes.CDLL(path), ctypes.c_int()
        if kind == "cudart":
            library.cudaRuntimeGetVersion(ctypes.byref(value))
            return (
                "%d.%d" % (value.value // 1000, value.value % 1000 // 10) if value.value else None
            )
        parts = []
        for part in range(3):
            getattr(library, kind + "GetProperty")(part, ctypes.byref(value))
            parts.append(str(value.value))
        return ".".join(parts)
    except (OSError, AttributeError):
        return None


def _libraries():
    # type: () -> None
    if not os.path.exists("/proc/self/maps"):
        return
    with open("/proc/self/maps") as maps:
        paths = sorted(set(line[line.index("/") :].strip() for line in maps if "/" in line))
    found = [(re.match(LIBRARY, os.path.basename(path)), path) for path in paths]
    _report(libraries=[[m.group(1), path, _version(m.group(1), path)] for m, path in found if m])


def _try(name):
    # type: (str) -> None
    names = {"list_libraries": _libraries}  # type: dict[str, Any]
    try:
        names[name] = __import__(name)
        _libraries()  # Now as well, in case the product crashes or hangs.
        eval(compile(_PRODUCTS[name], "<matrix product>", "exec"), names)
        _report(result=names["result"])
    finally:
        _libraries()


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # PYTHONSAFEPATH leaves it out.
    builds = __import__("_gpusession_builds")
    sys.path[:] = [folder for folder in sys.path if folder != sys.path[0]]
    if sys.argv[1:2] == ["--load"]:
        for library in sys.argv[2:]:
            _version("cudart", library)
        _libraries()
    else:
        _try(sys.argv[1]) if sys.argv[1:] else _survey(builds)
