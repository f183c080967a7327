import contextlib

import pytest

from testbed.servers import Servers, is_isolated


@pytest.fixture
def servers(folder):
    """Whatever a test does with them, no process may reach Dask's `get_ip`."""
    if not is_isolated():
        pytest.skip("it runs only under `python -m testbed.servers -m pytest`")
    with contextlib.closing(Servers(folder)) as servers:
        yield servers
        for log in sorted(folder.glob("*/*.err")):  # pytest shows this if the test has failed.
            print(log.read_text(), end="")
    assert servers.routes_looked_up() == []
