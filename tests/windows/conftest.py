"""These tests need the stand-in driver that `wine.py` installs."""

import platform

import pytest
from desk import Desk

# pytest's report asks for it. Python would ask WMI, after which Wine can hang at the exit.
platform.node = lambda: "wine"


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    yield desk
    desk.close()
