"""The releases that today's code must stay compatible with, and how one of them is upgraded."""

import shutil

import pytest

from testbed.lab import ROOT

#: The first release has sessions, `run` and `Executor`. The second adds the store and parking.
FIRST, SECOND = "8493615", "46dd17f"
RELEASES = FIRST, SECOND
TODAY = "today"

#: For a test of two sides, each of which is the second release once and today's code once.
both_ways = pytest.mark.parametrize(("one", "other"), [(SECOND, TODAY), (TODAY, SECOND)])


def upgrade(site):
    """Put today's package into this folder. As with pip, none of the old files is left."""
    shutil.rmtree(site / "gpusession")
    # Another test's Python may be writing a compiled module, under a name that is soon gone.
    drafts = shutil.ignore_patterns("*.pyc.*")
    shutil.copytree(ROOT / "gpusession", site / "gpusession", ignore=drafts)
