"""Fails if a test ran in none of the nox sessions: ``python -m testbed.skips FOLDER``.

FOLDER holds one JUnit report from each session.
"""

import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
#: The tests that may be skipped everywhere, by the start of their names, and why.
EXCUSED = {
    "tests.real_gpu.": "CI has no GPU",
    "tests.compatibility.": "a checkout may have no git history",
    "tests.explain.test_explain.test_public_logs": "the public logs are not part of the project",
}


def never_run(reports, modules):
    """The tests that every report skipped, and the modules that no report mentions."""
    ran, seen = set(), set()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            seen.add(name := f"{case.get('classname')}.{case.get('name')}")
            if case.find("skipped") is None:
                ran.add(name)
    absent = {f"{m}.*" for m in modules if not any(name.startswith(f"{m}.") for name in seen)}
    return sorted(seen - ran | absent)


if __name__ == "__main__":
    files = (path.relative_to(ROOT) for path in ROOT.glob("tests/**/test_*.py"))
    modules = [".".join(path.with_suffix("").parts) for path in files]
    excuses = []
    for name in never_run(Path(sys.argv[1]).glob("*.xml"), modules):
        excuses.append(next((EXCUSED[start] for start in EXCUSED if name.startswith(start)), None))
        print(f"{name} ran in no session: {excuses[-1] or 'THIS IS NOT EXCUSED'}")
    sys.exit(not all(excuses))
