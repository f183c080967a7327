"""`Executor` passes the tests that CPython has for every executor."""

import importlib.util

import pytest

from . import cpython_suite

is_installed = importlib.util.find_spec("test") and importlib.util.find_spec(
    "test.test_concurrent_futures"
)


@pytest.mark.slow
@pytest.mark.skipif(not is_installed, reason="this Python was installed without its tests")
@pytest.mark.parametrize("name", cpython_suite.MODULES)
def test_cpythons_own_tests_pass(build, name):
    done = build(1).run(cpython_suite.__file__, name)
    assert done.returncode == 0, done.stderr
