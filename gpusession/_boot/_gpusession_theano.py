"""Works out Theano's flags. Theano mostly runs on Python 2.7, so this keeps to that syntax."""

import os
import re

MYPY = False
if MYPY:
    from collections.abc import Sequence

UNCAPPED = "Theano is pinned, but not held to the budget: it has no memory limit."


def flags(users_flags, package, fraction, total):
    # type: (str, Sequence[str], float, int) -> str
    """Return the user's flags, with the pinned GPU as device and preallocation kept to the cap.

    *package* is Theano's search path. Ours are appended, since of a key that is given twice Theano
    takes the last.
    """
    given = dict(part.strip().split("=", 1) for part in users_flags.split(",") if "=" in part)
    if given.get("device") == "cpu":
        return users_flags
    result = [users_flags] if users_flags else []
    result.append("device=%s0" % _back_end(given.get("device", ""), package))
    for key in ("gpuarray.preallocate", "lib.cnmem"):
        try:
            amount = float(given.get(key, 0))  # A share of the card up to 1, and MiB above that.
        except ValueError:
            continue
        share = amount if amount <= 1 else amount * 2**20 / total
        if share > fraction:
            result.append("%s=%.6f" % (key, fraction - 1e-6))
    return ",".join(result)


def _back_end(device, package):
    # type: (str, Sequence[str]) -> str
    """Return the back end that the user's *device* names, or else the newest that Theano has."""
    named = re.match("cuda|gpu", device)
    if named:
        return named.group()
    if any(os.path.isdir(os.path.join(folder, "gpuarray")) for folder in package):
        return "cuda"
    return "gpu"
