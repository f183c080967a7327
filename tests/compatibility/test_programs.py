"""A program that was written against a release keeps working."""

import os
import re
from pathlib import Path

import pytest

from tests.gpu.test_mps import with_mps

from . import program_46dd17f
from .releases import FIRST, RELEASES, SECOND, TODAY

NAMED = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"
PARAMETERS = """
import inspect

def parameters(thing):
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [(p.name, p.kind.name, repr(p.default)) for p in found if p.name != "self"]
"""
SIGNATURES = f"""{PARAMETERS}
import gpusession.testing, gpusession.integrations.spark
things = {{name: getattr(gpusession, name) for name in gpusession.__all__}}
things["simulate"] = gpusession.testing.simulate
things["task"] = gpusession.integrations.spark.task
for owner in ("Session", "Executor"):
    members = inspect.getmembers(things[owner])
    things |= {{owner + "." + name: member for name, member in members if name[0] != "_"}}

signatures = {{name: parameters(thing) for name, thing in things.items()}}
signatures["Session"] = []  # Only acquire() makes one.
signatures
"""
#: `tests/integrations` runs these with the real Optuna and Hydra. Their signatures need neither.
INTEGRATIONS = f"""{PARAMETERS}
from unittest.mock import MagicMock
for name in "optuna omegaconf hydra hydra.types hydra.core.config_store hydra.core.utils".split():
    sys.modules[name] = MagicMock()
sys.modules["hydra.plugins.launcher"] = MagicMock(Launcher=object)
from gpusession.integrations.optuna import optimize
import hydra_plugins.gpusession_launcher as plugin
assert plugin.__file__.startswith(os.path.dirname(gpusession.__path__[0]))

stored = sys.modules["hydra.core.config_store"].ConfigStore.instance().store.call_args.kwargs
# A config gives the launcher's options by name, so their order is free.
options = [(name, "KEYWORD_ONLY", default) for name, _, default in parameters(stored["node"])]
{{"optimize": parameters(optimize), stored["group"] + "=" + stored["name"]: options}}
"""


def program_of(release):
    return Path(__file__).with_name(f"program_{release}.py")


@pytest.mark.parametrize("version", [FIRST, TODAY])
def test_the_first_releases_program_runs_unchanged(build, using, version):
    lab = with_mps(build(2, seed=os.urandom(8)))
    done = lab.run(program_of(FIRST), **using(version, lab))
    assert done.stdout == "it ran to its end\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("part", [part.__name__ for part in program_46dd17f.PARTS])
@pytest.mark.parametrize("version", [SECOND, TODAY])
def test_the_second_releases_program_runs_unchanged(build, using, version, part):
    lab = with_mps(build(2, parking=0.0, seed=os.urandom(8)))
    done = lab.run(program_of(SECOND), part, **using(version, lab))
    assert done.stdout == "it ran to its end\n", done.stderr


def interface(lab):
    """Its names, arguments, commands, flags and columns, each with what it belongs to."""
    found = set()
    for name, parameters in lab.process()(SIGNATURES).items():
        found.add((name, name.rpartition(".")[2]))
        found.update((name, word) for word, kind, _ in parameters if kind in NAMED)
    for command in re.findall(r"^ {4}([a-z-]+)", lab.command("--help").stdout, re.MULTILINE):
        usage = lab.command(command, "--help").stdout
        flags = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", usage)
        found.update((command, word) for word in [command, *flags] if word not in ("-h", "--help"))
    columns = lab.command("history", "--csv").stdout.strip()
    found.update(("history", column) for column in re.findall(r"\w+", columns))
    return found


def left_out(expected, release):
    used = set(re.findall(r"[\w-]+", program_of(release).read_text()))
    return {(owner, word) for owner, word in expected if word not in used}


def test_those_programs_leave_no_name_argument_or_flag_out(build, view):
    lab = build(1)
    first, second = (interface(view(release, lab)) for release in RELEASES)
    assert {("Executor.shutdown", "cancel_futures"), ("run", "--strict")} <= first
    assert left_out(first, FIRST) == set()
    added = second - first
    assert {("acquire", "park_after"), ("LeaseStatus", "strayed"), ("history", "parks")} <= added
    assert {("submit", "--max-running"), ("logs", "-f"), ("resume", "resume")} <= added
    assert left_out(added, SECOND) == set()


@pytest.mark.parametrize(
    ("release", "signatures"),
    [(FIRST, SIGNATURES), (SECOND, SIGNATURES), (SECOND, INTEGRATIONS)],
    ids=[FIRST, SECOND, f"{SECOND}-integrations"],
)
def test_arguments_keep_their_places_and_their_defaults(build, view, release, signatures):
    lab = build(1)
    released, today = (view(version, lab).process()(signatures) for version in (release, TODAY))
    for name, parameters in released.items():
        positional = [parameter for parameter in parameters if "POSITIONAL" in parameter[1]]
        assert today[name][: len(positional)] == positional, name
        assert set(parameters) <= set(today[name]), name


def test_todays_code_has_a_version_of_its_own(build, view):
    lab = build(1)
    today, *released = (
        view(v, lab).process()("gpusession.__version__") for v in (TODAY, *RELEASES)
    )
    assert today not in released
