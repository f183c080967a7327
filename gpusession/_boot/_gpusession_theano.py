"""Theano's settings. It mostly runs on Python 2.7, so this keeps to the syntax of that."""

import os
import re

MYPY = False
if MYPY:
    from collections.abc import Sequence

UNCAPPED = "Theano is pinned, but not held to the budget: it has no memory limit."


def flags(theirs, package, fraction, total):
    # type: (str, Sequence[str], float, int) -> str
    """*theirs*, with the device made the pinned GPU and any preallocation kept to the cap.

    *package* is Theano's search path. Of a key that is given twice, Theano takes the last.
    """
    given = dict(part.strip().split("=", 1) for part in theirs.split(",") if "=" in part)
    if given.get("device") == "cpu":
        return theirs
    back_end = re.match("cuda|gpu", given.get("device", ""))
    has_new = any(os.path.isdir(os.path.join(folder, "gpuarray")) for folder in package)
    ours = ["device=%s0" % (back_end.group() if back_end else "cuda" if has_new else "gpu")]
    for key in ("gpuarray.preallocate", "lib.cnmem"):
        try:
            amount = float(given.get(key, 0))  # A share of the card up to 1, and MiB above that.
        except ValueError:
            continue
        if (amount if amount <= 1 else amount * 2**20 / total) > fraction:
            ours.append("%s=%.6f" % (key, fraction - 1e-6))
    return ",".join(([theirs] if theirs else []) + ours)
