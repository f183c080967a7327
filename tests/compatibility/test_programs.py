"""A program that was written against the release keeps working."""

import os
import re
from pathlib import Path

import pytest

from tests.gpu.test_mps import with_mps

PROGRAM = Path(__file__).with_name("released_program.py")
NAMED = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"
SIGNATURES = """
import inspect, gpusession.testing, gpusession.integrations.spark
things = {name: getattr(gpusession, name) for name in gpusession.__all__}
things |= {"simulate": gpusession.testing.simulate, "task": gpusession.integrations.spark.task}
for owner in ("Session", "Executor"):
    members = inspect.getmembers(things[owner])
    things |= {f"{owner}.{name}": member for name, member in members if name[0] != "_"}

def parameters(thing):
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [(p.name, p.kind.name, repr(p.default)) for p in found if p.name != "self"]

signatures = {name: parameters(thing) for name, thing in things.items()}
signatures | {"Session": []}  # Only acquire() makes one.
"""


@pytest.mark.parametrize("version", ["release", "today"])
def test_the_released_program_runs_unchanged(build, using, version):
    lab = with_mps(build(2, seed=os.urandom(8)))
    done = lab.run(PROGRAM, **using(version, lab))
    assert done.stdout == "it ran to its end\n", done.stderr


def test_that_program_leaves_no_name_argument_or_flag_out(build, using):
    lab = build(1)
    settings = using("release", lab)
    expected = set()
    for name, parameters in lab.process(**settings)(SIGNATURES).items():
        expected.add(name.rpartition(".")[2])
        expected.update(word for word, kind, _ in parameters if kind in NAMED)
    for command in ([], ["run"], ["status"], ["doctor"], ["explain"], ["spark-discover"]):
        usage = lab.command(*command, "--help", **settings).stdout
        expected.update(command, re.findall(r"--[a-z]+", usage))
    assert {"cancel_futures", "--strict", "resize"} <= expected
    assert expected - set(re.findall(r"[\w-]+", PROGRAM.read_text())) == set()


def test_arguments_keep_their_places_and_their_defaults(build, using):
    lab = build(1)
    released, today = (lab.process(**using(v, lab))(SIGNATURES) for v in ("release", "today"))
    for name, parameters in released.items():
        positional = [parameter for parameter in parameters if parameter[1] != "KEYWORD_ONLY"]
        assert today[name][: len(positional)] == positional, name
        assert set(parameters) <= set(today[name]), name
