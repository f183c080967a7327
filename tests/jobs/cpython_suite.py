"""Runs one class of CPython's own tests of executors against ours: ``cpython_suite.py CLASS``."""

import importlib
import os
import sys
import unittest
from pathlib import Path

import gpusession

#: From Python 3.11.5 on, the tests are a package with these modules.
MODULES = {
    "ExecutorTest": "executor",
    "ExecutorShutdownTest": "test_shutdown",
    "WaitTests": "test_wait",
    "AsCompletedTests": "test_as_completed",
}
#: It expects that the first task can no longer be cancelled. Ours can, until it has its lease.
NOT_FOR_US = {"test_cancel_futures": None}


class GpuExecutor(gpusession.Executor):
    """It takes the first argument of the standard executors."""

    def __init__(self, max_workers):
        super().__init__(0.1, max_workers=max_workers)


def find(module, name):
    tests = importlib.import_module("test.test_concurrent_futures")
    if hasattr(tests, "__path__"):
        tests = importlib.import_module(f"{tests.__name__}.{module}")
    return getattr(tests, name)


def use_ours_in_scripts(module):
    """Some tests run a script that imports their executor from `concurrent.futures`."""
    run = module.assert_python_ok
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])

    def run_with_ours(flag, script):
        ours = script.replace("concurrent.futures import Gpu", "cpython_suite import Gpu")
        return run(flag, ours, PYTHONPATH=path)

    module.assert_python_ok = run_with_ours


def main(name):
    tests = find(MODULES[name], name)
    if name == "ExecutorShutdownTest":
        use_ours_in_scripts(sys.modules[tests.__module__])
    bases = tests, find("util", "ExecutorMixin"), find("util", "BaseTestCase")
    case = type(name, bases, {"executor_type": GpuExecutor, **NOT_FOR_US})
    result = unittest.TextTestRunner(verbosity=2).run(
        unittest.TestLoader().loadTestsFromTestCase(case)
    )
    sys.exit(0 if result.wasSuccessful() and result.testsRun else 1)


if __name__ == "__main__":
    main(sys.argv[1])
