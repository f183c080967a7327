"""What a framework was built for, read from its files, and whether that suits a card.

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
    return os.environ.get(CHECK_VARIABLE, "").strip().lower() not in ("0", "off", "no", "false")


def read(name, site):
    # type: (str, str) -> dict[str, Any]
    """The build of the framework *name* in the folder *site*. What is not known is None.

    `cuda` is the major and perhaps the minor version. `binaries` and `ptx` are like "86" or "90a".
    """
    build = dict.fromkeys(["version", "gpu", "cuda", "binaries", "ptx"])  # type: dict[str, Any]
    build.update(name=name, site=site)
    reader = {"torch": _torch, "tensorflow": _tensorflow, "jax": _jax, "cupy": _cupy}.get(name)
    if reader:
        reader(build, site)
    if build["cuda"] and not 3 <= build["cuda"][0] < 30:  # A wrong refusal is worse than no check.
        build["cuda"] = None
    return build


def describe(build):
    # type: (dict[str, Any]) -> str
    parts = ["CUDA " + _dotted(build["cuda"])] if build["cuda"] else []
    if build["binaries"]:
        parts.append("code for " + " ".join("sm_" + arch for arch in build["binaries"]))
    if build["gpu"] is False:
        parts = ["CPU only"]
    title = " ".join(filter(None, [TITLES.get(build["name"], build["name"]), build["version"]]))
    return title + (" (%s)" % ", ".join(parts) if parts else "")


def judge(build, card, capability, driver):
    # type: (dict[str, Any], str, Any, Any) -> Optional[tuple[bool, str, str, str]]
    """Whether failure is certain, its cause, the problem and the fix; or None if all is well.

    *driver* is the newest CUDA that the driver runs, unless the build comes with its own figure.
    """
    driver = build.get("driver") or driver
    cuda, what = tuple(build["cuda"] or ()), describe(build)
    # From CUDA 11 on, a driver runs every release of its major version.
    if cuda and driver and tuple(driver) < (cuda if cuda[0] < 11 else cuda[:1]):
        problem = "%s needs a newer driver than this one, which runs CUDA up to %s"
        fix = "Install a build for CUDA %d, or upgrade the driver to %s or later."
        least = _LEAST_DRIVER.get(cuda[0], "one for CUDA %d" % cuda[0])
        return True, "driver_mismatch", problem % (what, _dotted(driver)), fix % (driver[0], least)
    if not cuda or not capability or tuple(capability) > _NEWEST_CARD:
        return None

    capability = tuple(capability)
    on = "%s (compute capability %s)" % (card, _dotted(capability))
    first = max([version for since, version in _FIRST_CUDA if capability >= since] or [(0, 0)])
    too_new = cuda < first[: len(cuda)]
    fix = "Install a build for CUDA %s or later." % _dotted(max(first, (11, 1)))
    if not too_new:
        fix = "Install a build that includes sm_%d%d; for an old card, an older one." % capability
    if capability < _OLDEST_CARD.get(cuda[0], (0, 0)) or (cuda[0] <= 10 and capability[0] >= 8):
        return True, "arch_mismatch", "%s cannot run on %s" % (what, on), fix
    if build["binaries"] is None:
        if too_new and not any(_runs("%d%d" % since, capability) for since in _known_to(cuda)):
            return False, "arch_mismatch", "%s is older than %s, and may fail" % (what, on), fix
        return None
    if any(_runs(arch, capability) for arch in build["binaries"]):
        return None
    if any(arch.isdigit() and _capability(arch) <= capability for arch in build["ptx"] or ()):
        problem = "%s has no code for %s, and must compile it first, which can take many minutes"
        return False, "arch_mismatch", problem % (what, on), fix
    return True, "arch_mismatch", "%s has no code for %s" % (what, on), fix


def judge_here(build, card, capability, driver):
    # type: (dict[str, Any], str, Any, Any) -> Optional[tuple[bool, str, str, str]]
    """`judge` for a child, whose library path may hold a newer driver than its launcher's."""
    verdict = judge(build, card, capability, driver)
    if verdict and verdict[1] == "driver_mismatch":
        return judge(build, card, capability, own_driver() or driver)
    return verdict


def own_driver():
    # type: () -> Optional[list[int]]
    """The newest CUDA of the driver library that this process loads. It does not start CUDA."""
    try:
        import ctypes

        version = ctypes.c_int()
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        library.cuDriverGetVersion(ctypes.byref(version))
    except (ImportError, OSError, AttributeError):
        return None
    return [version.value // 1000, version.value % 1000 // 10] if version.value else None


def _known_to(cuda):
    # type: (tuple[int, ...]) -> list[tuple[int, int]]
    return [since for since, version in _FIRST_CUDA if cuda >= version[: len(cuda)]]


def _runs(arch, capability):
    # type: (str, tuple[int, ...]) -> bool
    """A binary runs on later cards of its major version, unless it is for one card ("a")."""
    built = _capability(arch)
    return built == capability if arch.endswith("a") else built <= capability < (built[0] + 1,)


def _capability(arch):
    # type: (str) -> tuple[int, ...]
    return divmod(int(arch.rstrip("af")), 10)


def _torch(build, site):
    # type: (dict[str, Any], str) -> None
    text = _text(site, "torch/version.py")
    build["version"] = _find(r"__version__ *= *['\"]([^'\"]+)", text)
    build["cuda"] = _numbers(_find(r"(?m)^cuda\b[^=\n]*= *['\"]([\d.]+)", text))
    if text:
        build["gpu"] = bool(build["cuda"])
    flags = (
        _find(r"NVCC_FLAGS_EXTRA(.*)", _text(site, "torch/include/ATen/cuda/CUDAConfig.h")) or ""
    )
    codes = " ".join(re.findall(r"code=([^;\s]+)", flags))
    if codes:
        build["binaries"] = re.findall(r"sm_(\d+[af]?)", codes)
        build["ptx"] = re.findall(r"compute_(\d+[af]?)", codes)


def _tensorflow(build, site):
    # type: (dict[str, Any], str) -> None
    build["version"] = _installed(site, r"(?:tensorflow|tf_nightly)(?:_gpu|_cpu)?-(\d[^-]*)\.")
    for root in ("tensorflow_core/", "tensorflow/"):  # 1.15 to 2.1 keep their files in the first.
        info = _text(site, root + "python/platform/build_info.py")
        is_cuda = _find(r"is_cuda_build\W+(True|False)", info)
        if is_cuda:
            build["gpu"] = is_cuda == "True"
            config = _text(site, root + _TF_CONFIGS[0]) or _text(site, root + _TF_CONFIGS[1])
            version = _find(r'TF_CUDA_VERSION "(\d[\d._]*)', config)
            version = version or _find(r"cuda_version\w*\W+(\d[\d._]*)", info)
            # On Windows it is the end of a library's name, as in cudart64_112.dll.
            version = re.sub(
                r"^64_(\d+)(\d)$", r"\1.\2", re.sub(r"^64_(1\d)$", r"\1", version or "")
            )
            listed = _find(r"TF_CUDA_(?:COMPUTE_)?CAPABILITIES(.*)", config) or ""
            archs = re.findall(r"\d\d+", listed.replace(".", ""))
            if build["gpu"]:
                # The header does not say which have PTX. Assuming it means no wrong refusal.
                build.update(cuda=_numbers(version), binaries=archs or None, ptx=archs)
            return


def _jax(build, site):
    # type: (dict[str, Any], str) -> None
    build["version"] = _installed(site, r"jaxlib-(\d[^-]*)\.")
    plugins = [name for name in _names(site) if re.match(r"jax_cuda\d+_plugin$", name)]
    if len(plugins) == 1:  # With none, it may be in another folder of the path.
        build.update(gpu=True, cuda=_numbers(_find(r"(\d+)", plugins[0])))


def _cupy(build, site):
    # type: (dict[str, Any], str) -> None
    names = [name for name in _names(site) if re.match(r"cupy_cuda\d+x?-.*-info$", name)]
    if len(names) == 1:
        tag, version = names[0][len("cupy_cuda") : -len(".dist-info")].split("-", 1)
        cuda = [int(tag[:-1])] + ([] if tag.endswith("x") else [int(tag[-1])])
        build.update(gpu=True, cuda=cuda, version=version)


def _installed(site, pattern):
    # type: (str, str) -> Optional[str]
    found = (_find("^" + pattern + "dist-info$", name) for name in _names(site) if name[:1] in "tj")
    return next((version for version in found if version), None)


def _names(site):
    # type: (str) -> list[str]
    try:
        return os.listdir(site)
    except EnvironmentError:
        return []


def _text(site, path):
    # type: (str, str) -> str
    try:
        with open(os.path.join(site, path), "rb") as file:
            return str(file.read(65536).decode("ascii", "ignore"))
    except EnvironmentError:
        return ""


def _find(pattern, text):
    # type: (str, str) -> Optional[str]
    match = re.search(pattern, text)
    return match.group(1) if match else None


def _numbers(version):
    # type: (Optional[str]) -> Optional[list[int]]
    match = re.match(r"(\d+)(?:\.(\d+))?", version or "")
    return [int(part) for part in match.groups() if part] if match else None


def _dotted(numbers):
    # type: (Any) -> str
    return ".".join(map(str, numbers))
