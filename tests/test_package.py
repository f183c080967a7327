"""The public surface, and the rules that hold for the source as a whole."""

import ast
import inspect
import sys
import typing

import pytest

import gpusession
from gpusession.integrations import spark
from gpusession.testing import simulate
from testbed.lab import ROOT
from testbed.skips import never_run

PACKAGE = ROOT / "gpusession"
PUBLIC = {name: getattr(gpusession, name) for name in gpusession.__all__}
PUBLIC |= {"simulate": simulate, "task": spark.task}


def classes_in(hint):
    inner = (found for part in typing.get_args(hint) for found in classes_in(part))
    return {*inner, *([hint] if isinstance(hint, type) else [])}


@pytest.mark.parametrize("name", PUBLIC)
def test_type_hints_resolve_and_name_only_exported_types(name):
    thing = PUBLIC[name]
    members = dict(vars(thing)) if inspect.isclass(thing) else {}
    if thing is gpusession.Session:
        del members["__init__"]  # Only acquire() makes one.
    public = [m for key, m in members.items() if key.endswith("__") or not key.startswith("_")]
    functions = filter(inspect.isfunction, (getattr(m, "fget", m) for m in public))
    for hint in (h for f in [thing, *functions] for h in typing.get_type_hints(f).values()):
        ours = {kind for kind in classes_in(hint) if kind.__module__.startswith("gpusession")}
        assert ours <= set(PUBLIC.values())


def test_type_checkers_are_told_of_every_public_name():
    tree = ast.parse((PACKAGE / "__init__.py").read_text())
    aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
    assert {alias.name for alias in aliases if alias.asname == alias.name} == set(
        gpusession.__all__
    )


def test_what_children_load_needs_only_the_standard_library_of_python_3_7():
    files = [PACKAGE / "errors.py", *PACKAGE.glob("_caps/**/*.py"), *PACKAGE.glob("_boot/*.py")]
    imported = set()
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 7))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    others = imported - sys.stdlib_module_names - {file.stem for file in PACKAGE.glob("_boot/*")}
    assert others == {"tensorflow"}  # Only from inside a call that TensorFlow itself has made.


def test_there_is_one_fork_hook():
    """But for those in `_boot`, which runs in children that have no gpusession."""
    hooks = [file for file in PACKAGE.rglob("*.py") if "os.register_at_fork(" in file.read_text()]
    assert [file for file in hooks if file.parent.name != "_boot"] == [PACKAGE / "_claim/forks.py"]


def test_a_test_that_every_session_skips_is_noticed(tmp_path):
    case = '<testcase classname="tests.a" name="{}">{}</testcase>'
    for session, skipped in (("first", "xy"), ("second", "yz")):
        cases = (case.format(name, "<skipped/>" * (name in skipped)) for name in "xyz")
        (tmp_path / f"{session}.xml").write_text(f"<testsuite>{''.join(cases)}</testsuite>")
    assert never_run(tmp_path.iterdir(), ["tests.a", "tests.b"]) == ["tests.a.y", "tests.b.*"]
