"""Compares the card and the driver with the CUDA version, and the libraries with each other."""

import re
from collections.abc import Iterator

from .causes import ARCH, DRIVER, LIBRARY, Clue
from .phrases import Seen

_Version = tuple[int, int]

# What follows each word in a card's name, and the compute capability of that generation.
_NAMES: dict[str, dict[str, _Version]] = {
    "RTX {next}": {
        "50[5-9]0|pro[2-6]000": (12, 0),
        r"40[5-9]0|\d000ada": (8, 9),
        r"30[5-9]0|a\d[05]00": (8, 6),
        "20[6-8]0": (7, 5),
    },
    "GTX {next}": {"16[56]0": (7, 5), "10[5-8]0": (6, 1), "9[5-8]0": (5, 2), "7[6-8]0": (3, 0)},
    "Tesla {next}": {"t4": (7, 5), "v100": (7, 0), "p100": (6, 0), "k[248]0": (3, 5)},
    "NVIDIA {next}": {
        "g?b[23]00": (10, 0),
        "g?h[128]00|h20": (9, 0),
        "l40?s?": (8, 9),
        "a[18]00|a30": (8, 0),
        "a10g?|a40": (8, 6),
    },
    "name: {next}": {"a100": (8, 0)},
}
_CAPABILITIES = ("compute capability: {capability}", "compute capability {capability}")
_MAJOR_MINOR = "major: {n} minor: {n} memoryClockRate"

# The newest generation that the libraries of each CUDA release, and those before it, run on.
_NEWEST = {(8, 0): 6, (10, 2): 7, (11, 7): 8, (12, 6): 9}
_OLDEST = {12: (5, 0), 13: (7, 5)}
_LEAST_DRIVER = {9: 384, 10: 410, 11: 450, 12: 525, 13: 580}

# A library's name gives only the major version: all of CUDA 11 ships libcudart.so.11.0.
_LOADED = (
    "opened dynamic library libcudart.so.{major}",
    "opened dynamic library libcublas.so.{major}",
    "opened CUDA library libcublas.so.{major}",
    "opened dynamic library cudart64_{major}",
    "opened dynamic library cublas64_{major}",
    "opened CUDA library cublas64_{major}",
)
_WHEEL = "+cu{major}{n}"
# Not "CUDA Version:", which in nvidia-smi is the most that the driver allows.
_STATED = (
    "CUDA used to build PyTorch: {capability}",
    "torch.version.cuda: {capability}",
    "+cuda{capability}",
    "cudatoolkit={capability}",
    "cudatoolkit {capability}",
    "/usr/local/cuda-{capability}",
    "CUDA {capability}",
)
_TENSORFLOW = (
    "tensorflow-gpu=={version}",
    "tensorflow-gpu {version}",
    "TensorFlow version: {version}",
    "TensorFlow {version}",
)
# Only the releases of TensorFlow for CUDA 10 and older print these.
_OLD_TENSORFLOW = (
    "/tensorflow_core/python/",
    "(see above for traceback)",
    "opened dynamic library libcudnn.so.7",
)
_DRIVERS = ("Driver Version: {n}.", "kernel reported version is: {n}.")
PHRASES = (
    *_NAMES,
    *_CAPABILITIES,
    _MAJOR_MINOR,
    *_LOADED,
    _WHEEL,
    *_STATED,
    *_TENSORFLOW,
    *_OLD_TENSORFLOW,
    *_DRIVERS,
)


def clues(seen: Seen) -> Iterator[Clue]:
    majors = sorted({int(major) for phrase in _LOADED for (major,) in seen.get(phrase, ())})
    if len(majors) > 1:
        yield Clue(LIBRARY, 85, f"libraries of CUDA {majors[0]} and {majors[-1]} were both loaded")
    build = next(_builds(seen), None)
    if build is None:
        return
    name, cuda = build
    for card in _cards(seen):
        if not _supports(cuda, card):
            shown = f"compute capability {card[0]}.{card[1]}"
            yield Clue(ARCH, 89, f"{name} does not support the card's {shown}")
    for phrase in _DRIVERS:
        for (driver,) in seen.get(phrase, ()):
            if 300 < int(driver) < _LEAST_DRIVER.get(cuda[0], 0):
                yield Clue(DRIVER, 87, f"driver {driver} is too old for {name}")


def card_fits(seen: Seen) -> bool:
    """Return whether the log shows both the cards and the build, and they go together."""
    build = next(_builds(seen), None)
    cards = list(_cards(seen))
    if build is None or not cards:
        return False
    _, cuda = build
    return all(_supports(cuda, card) for card in cards)


def _supports(cuda: _Version, card: _Version) -> bool:
    if cuda < (10, 0) and card >= (7, 5):  # cuBLAS 9 loads on Turing, then fails in its kernels.
        return False
    too_new = any(cuda <= release and card[0] > newest for release, newest in _NEWEST.items())
    return not too_new and card >= _OLDEST.get(cuda[0], (0, 0))


def _cards(seen: Seen) -> Iterator[_Version]:
    """Yield the compute capabilities that the log states, or else those of the cards it names."""
    stated = [_parse_version(text) for phrase in _CAPABILITIES for (text,) in seen.get(phrase, ())]
    stated += [(int(major), int(minor)) for major, minor in seen.get(_MAJOR_MINOR, ())]
    if stated:
        yield from stated
        return
    for phrase, models in _NAMES.items():
        for (text,) in seen.get(phrase, ()):
            for pattern, capability in models.items():
                if re.match(pattern, text):
                    yield capability
                    break


def _builds(seen: Seen) -> Iterator[tuple[str, _Version]]:
    """Yield the CUDA versions that the log shows, the most reliable first."""
    for major, minor in seen.get(_WHEEL, ()):
        yield f"CUDA {major}.{minor[0]}", (int(major), int(minor[0]))
    for phrase in _LOADED:
        for (major,) in seen.get(phrase, ()):
            # With the minor version unknown, the build gets the benefit of the doubt.
            yield f"CUDA {major}", (int(major), {"8": 0, "10": 2}.get(major, 9))
    for phrase in _STATED:
        for (text,) in seen.get(phrase, ()):
            if _parse_version(text) >= (7, 0):
                yield f"CUDA {text}", _parse_version(text)
    for phrase in _TENSORFLOW:
        for (text,) in seen.get(phrase, ()):
            if "." in text and (1, 0) <= (release := _parse_version(text)) < (2, 4):
                yield f"TensorFlow {release[0]}.{release[1]} (CUDA 10 or older)", (10, 2)
    if any(phrase in seen for phrase in _OLD_TENSORFLOW):
        yield "this TensorFlow (CUDA 10 or older)", (10, 2)


def _parse_version(text: str) -> _Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)
