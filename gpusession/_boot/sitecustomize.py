"""Caps the frameworks of a child process, which need not have gpusession installed.

A session puts this folder first on ``PYTHONPATH``. Any Python from 2.7 on runs this file, so it
keeps to the syntax that they share. It hides the user's own ``sitecustomize``, so it runs that too.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_users_sitecustomize():
    # type: () -> None
    ours = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        # The import machinery expects to find a module here, and Python 2 clears one that is lost.
        sys.modules.setdefault("sitecustomize", ours)
        sys.modules["_gpusession_sitecustomize"] = ours


try:
    if os.environ.get("GPUSESSION_CAP"):
        __import__("_gpusession_boot" if sys.version_info >= (3, 7) else "_gpusession_legacy")
finally:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _run_users_sitecustomize()
