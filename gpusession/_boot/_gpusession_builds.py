"""Reads from a framework's files what it was built for, and judges whether that suits a card.

Nothing here imports a framework. Children down to Python 2.7 run it, so it keeps to that syntax.
"""

import os
import re

MYPY = False
if MYPY:
    from typing import Any, Optional

CHECK_VARIABLE = "GPUSESSION_CHECK"
TITLES = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX", "cupy": "CuPy"}

_OLDEST_CARD = {11: (3, 5), 12: (5, 0), 13: (7, 5)}
#: The first CUDA with code for each family of cards. A card beyond the last is never refused.
_FIRST_CUDA = [((7, 5), (10, 0)), ((8, 0), (11, 0)), ((9, 0), (11, 8)), ((10, 0), (12, 8))]
_NEWEST_CARD = (12, 1)
_LEAST_DRIVER = {10: 410, 11: 450, 12: 525, 13: 580}
_TF_CONFIGS = [
    "include/external/local_config_cuda/cuda/cuda/cuda_config.h",
    "include/third_party/gpus/cuda/cuda_config.h",
]


def wanted():
    # type: () -> bool
    """Return whether builds are to be checked. The user can turn that off."""
    return os.environ.get(CHECK_VARIABLE, "").strip().lower() not in ("0", "off", "no", "false")


def read(name, site):
    # type: (str, str) -> dict[str, Any]
    """Read the build of the framework *name* in the folder *site*. What is not known is None.

    `cuda` is the major and perhaps the minor version. `binaries` and `ptx` are like "86" or "90a".
    """
    build = dict.fromkeys(["version", "gpu", "cuda", "binaries", "ptx"])  # type: dict[str, Any]
    build.update(name=name, site=site)
    reader = {
        "torch": _read_torch,
        "tensorflow": _read_tensorflow,
        "jax": _read_jax,
        "cupy": _read_cupy,
    }.get(name)
    if reader:
        reader(build, site)
    if build["cuda"] and not 3 <= build["cuda"][0] < 30:  # A wrong refusal is worse than no check.
        build["cuda"] = None
    return build


def describe(build):
    # type: (dict[str, Any]) -> str
    """Return a build in words, such as "PyTorch 2.4.0 (CUDA 12.1, code for sm_80 sm_90)"."""
    title = TITLES.get(build["name"], build["name"])
    if build["version"]:
        title += " " + build["version"]
    if build["gpu"] is False:
        return title + " (CPU only)"
    details = []
    if build["cuda"]:
        details.append("CUDA " + _dotted(build["cuda"]))
    if build["binaries"]:
        details.append("code for " + " ".join("sm_" + arch for arch in build["binaries"]))
    if not details:
        return title
    return "%s (%s)" % (title, ", ".join(details))


def judge(build, card, capability, driver):
    # type: (dict[str, Any], str, Any, Any) -> Optional[tuple[bool, str, str, str]]
    """Check a build against a card and a driver, and return None if it suits them.

    Otherwise return whether failure is certain, its cause, the problem and the fix. *driver* is the
    newest CUDA that the driver runs, unless the build comes with its own figure.
    """
    driver = build.get("driver") or driver
    cuda = tuple(build["cuda"] or ())
    if not cuda:
        return None
    what = describe(build)
    # From CUDA 11 on, a driver runs every release of its major version.
    needed = cuda if cuda[0] < 11 else cuda[:1]
    if driver and tuple(driver) < needed:
        problem = "%s needs a newer driver than this one, which runs CUDA up to %s"
        fix = "Install a build for CUDA %d, or upgrade the driver to %s or later."
        least = _LEAST_DRIVER.get(cuda[0], "one for CUDA %d" % cuda[0])
        return True, "driver_mismatch", problem % (what, _dotted(driver)), fix % (driver[0], least)
    if not capability or tuple(capability) > _NEWEST_CARD:
        return None

    capability = tuple(capability)
    on = "%s (compute capability %s)" % (card, _dotted(capability))
    first = max([version for since, version in _FIRST_CUDA if capability >= since] or [(0, 0)])
    too_new = cuda < first[: len(cuda)]
    if too_new:
        fix = "Install a build for CUDA %s or later." % _dotted(max(first, (11, 1)))
    else:
        fix = "Install a build that includes sm_%d%d; for an old card, an older one." % capability
    if capability < _OLDEST_CARD.get(cuda[0], (0, 0)) or (cuda[0] <= 10 and capability[0] >= 8):
        return True, "arch_mismatch", "%s cannot run on %s" % (what, on), fix
    if build["binaries"] is None:
        known = ["%d%d" % family for family in _families_known_to(cuda)]
        if too_new and not any(_runs_on(arch, capability) for arch in known):
            return False, "arch_mismatch", "%s is older than %s, and may fail" % (what, on), fix
        return None
    if any(_runs_on(arch, capability) for arch in build["binaries"]):
        return None
    if any(arch.isdigit() and _capability(arch) <= capability for arch in build["ptx"] or ()):
        problem = "%s has no code for %s, and must compile it first, which can take many minutes"
        return False, "arch_mismatch", problem % (what, on), fix
    return True, "arch_mismatch", "%s has no code for %s" % (what, on), fix


def judge_here(build, card, capability, driver):
    # type: (dict[str, Any], str, Any, Any) -> Optional[tuple[bool, str, str, str]]
    """Do as `judge`, but with this process's own driver library if *driver* is too old.

    A child's library path may hold a newer driver than its launcher's.
    """
    verdict = judge(build, card, capability, driver)
    if verdict and verdict[1] == "driver_mismatch":
        return judge(build, card, capability, own_driver() or driver)
    return verdict


def own_driver():
    # type: () -> Optional[list[int]]
    """Return the newest CUDA that this process's driver library runs, without starting CUDA."""
    try:
        import ctypes

        version = ctypes.c_int()
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        library.cuDriverGetVersion(ctypes.byref(version))
    except (ImportError, OSError, AttributeError):
        return None
    return [version.value // 1000, version.value % 1000 // 10] if version.value else None


def _families_known_to(cuda):
    # type: (tuple[int, ...]) -> list[tuple[int, int]]
    return [since for since, version in _FIRST_CUDA if cuda >= version[: len(cuda)]]


def _runs_on(arch, capability):
    # type: (str, tuple[int, ...]) -> bool
    """Return whether a binary for *arch* runs on a card.

    It runs on later cards of the same major version, unless the suffix "a" ties it to one.
    """
    built = _capability(arch)
    if arch.endswith("a"):
        return built == capability
    return built[0] == capability[0] and built <= capability


def _capability(arch):
    # type: (str) -> tuple[int, ...]
    return divmod(int(arch.rstrip("af")), 10)


def _read_torch(build, site):
    # type: (dict[str, Any], str) -> None
    text = _read_text(site, "torch/version.py")
    build["version"] = _first_group(r"__version__ *= *['\"]([^'\"]+)", text)
    build["cuda"] = _parse_version(_first_group(r"(?m)^cuda\b[^=\n]*= *['\"]([\d.]+)", text))
    if text:
        build["gpu"] = bool(build["cuda"])
    config = _read_text(site, "torch/include/ATen/cuda/CUDAConfig.h")
    flags = _first_group(r"NVCC_FLAGS_EXTRA(.*)", config) or ""
    codes = " ".join(re.findall(r"code=([^;\s]+)", flags))
    if codes:
        build["binaries"] = re.findall(r"sm_(\d+[af]?)", codes)
        build["ptx"] = re.findall(r"compute_(\d+[af]?)", codes)


def _read_tensorflow(build, site):
    # type: (dict[str, Any], str) -> None
    distribution = r"(?:tensorflow|tf_nightly)(?:_gpu|_cpu)?-(\d[^-]*)\."
    build["version"] = _installed_version(site, distribution)
    for root in ("tensorflow_core/", "tensorflow/"):  # 1.15 to 2.1 keep their files in the first.
        info = _read_text(site, root + "python/platform/build_info.py")
        is_cuda = _first_group(r"is_cuda_build\W+(True|False)", info)
        if is_cuda:
            break
    else:
        return
    build["gpu"] = is_cuda == "True"
    if not build["gpu"]:
        return
    config = _read_text(site, root + _TF_CONFIGS[0]) or _read_text(site, root + _TF_CONFIGS[1])
    version = (
        _first_group(r'TF_CUDA_VERSION "(\d[\d._]*)', config)
        or _first_group(r"cuda_version\w*\W+(\d[\d._]*)", info)
        or ""
    )
    # On Windows it is the end of a library's name, as in cudart64_12.dll or cudart64_112.dll.
    version = re.sub(r"^64_(1\d)$", r"\1", version)
    version = re.sub(r"^64_(\d+)(\d)$", r"\1.\2", version)
    listed = _first_group(r"TF_CUDA_(?:COMPUTE_)?CAPABILITIES(.*)", config) or ""
    archs = re.findall(r"\d\d+", listed.replace(".", ""))
    # The header does not say which have PTX. Assuming that all do means no wrong refusal.
    build.update(cuda=_parse_version(version), binaries=archs or None, ptx=archs)


def _read_jax(build, site):
    # type: (dict[str, Any], str) -> None
    build["version"] = _installed_version(site, r"jaxlib-(\d[^-]*)\.")
    plugins = [name for name in _list_folder(site) if re.match(r"jax_cuda\d+_plugin$", name)]
    if len(plugins) == 1:  # With none, it may be in another folder of the path.
        build.update(gpu=True, cuda=_parse_version(_first_group(r"(\d+)", plugins[0])))


def _read_cupy(build, site):
    # type: (dict[str, Any], str) -> None
    names = [name for name in _list_folder(site) if re.match(r"cupy_cuda\d+x?-.*-info$", name)]
    if len(names) == 1:
        tag, version = names[0][len("cupy_cuda") : -len(".dist-info")].split("-", 1)
        cuda = [int(tag[:-1])]  # The tag is like "12x" or "102".
        if not tag.endswith("x"):
            cuda.append(int(tag[-1]))
        build.update(gpu=True, cuda=cuda, version=version)


def _installed_version(site, pattern):
    # type: (str, str) -> Optional[str]
    """Return the version in the name of TensorFlow's or jaxlib's ``dist-info`` folder."""
    for name in _list_folder(site):
        if name.startswith(("t", "j")):  # This saves a search of every other name.
            version = _first_group("^" + pattern + "dist-info$", name)
            if version:
                return version
    return None


def _list_folder(site):
    # type: (str) -> list[str]
    try:
        return os.listdir(site)
    except EnvironmentError:
        return []


def _read_text(site, path):
    # type: (str, str) -> str
    try:
        with open(os.path.join(site, path), "rb") as file:
            return str(file.read(65536).decode("ascii", "ignore"))
    except EnvironmentError:
        return ""


def _first_group(pattern, text):
    # type: (str, str) -> Optional[str]
    match = re.search(pattern, text)
    return match.group(1) if match else None


def _parse_version(version):
    # type: (Optional[str]) -> Optional[list[int]]
    match = re.match(r"(\d+)(?:\.(\d+))?", version or "")
    return [int(part) for part in match.groups() if part] if match else None


def _dotted(numbers):
    # type: (Any) -> str
    return ".".join(map(str, numbers))
