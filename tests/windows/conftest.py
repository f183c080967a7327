"""These tests need the stand-in driver that `wine.py` installs."""

import pytest
from desk import Desk


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    yield desk
    desk.close()
