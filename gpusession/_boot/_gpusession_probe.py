"""Reports on the environment of the Python that runs it as a script, which may be as old as 2.7.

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


def _report_frameworks(builds):
    # type: (Any) -> None
    folders = [folder for folder in sys.path if os.path.isdir(folder)]
    sites = {}
    for name in _PRODUCTS:
        for folder in reversed(folders):
            if os.path.exists(os.path.join(folder, name, "__init__.py")):
                sites[name] = folder
    _report(python=sys.version.split()[0], sites=sites, path=folders, driver=builds.own_driver())


def _library_version(kind, path):
    # type: (str, str) -> Optional[str]
    """Load a CUDA library and ask for its version. File names often carry only the major one."""
    import ctypes

    try:
        library, value = ctypes.CDLL(path), ctypes.c_int()
        if kind == "cudart":
            library.cudaRuntimeGetVersion(ctypes.byref(value))
            if not value.value:
                return None
            return "%d.%d" % (value.value // 1000, value.value % 1000 // 10)
        parts = []
        for part in range(3):
            getattr(library, kind + "GetProperty")(part, ctypes.byref(value))
            parts.append(str(value.value))
        return ".".join(parts)
    except (OSError, AttributeError):
        return None


def _report_libraries():
    # type: () -> None
    if not os.path.exists("/proc/self/maps"):
        return
    with open("/proc/self/maps") as maps:
        paths = sorted(set(line[line.index("/") :].strip() for line in maps if "/" in line))
    libraries = []
    for path in paths:
        match = re.match(LIBRARY, os.path.basename(path))
        if match:
            kind = match.group(1)
            libraries.append([kind, path, _library_version(kind, path)])
    _report(libraries=libraries)


def _run_product(name):
    # type: (str) -> None
    names = {"list_libraries": _report_libraries}  # type: dict[str, Any]
    try:
        names[name] = __import__(name)
        _report_libraries()  # Now as well, in case the product crashes or hangs.
        eval(compile(_PRODUCTS[name], "<matrix product>", "exec"), names)
        _report(result=names["result"])
    finally:
        _report_libraries()


if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # PYTHONSAFEPATH leaves it out.
    builds = __import__("_gpusession_builds")
    sys.path[:] = [folder for folder in sys.path if folder != sys.path[0]]
    if sys.argv[1:2] == ["--load"]:
        for library in sys.argv[2:]:
            _library_version("cudart", library)
        _report_libraries()
    elif len(sys.argv) > 1:
        _run_product(sys.argv[1])
    else:
        _report_frameworks(builds)
