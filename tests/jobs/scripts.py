"""Runs a script from a file. It has no ``__main__`` guard, and its top must run only once."""

import textwrap

TOP = """
import os, sys
from gpusession import Executor
with open("tops", "a") as tops:
    tops.write("ran")

def in_task(function, *args, **options):
    with Executor(0.25, **options) as pool:
        return pool.submit(function, *args).result()

"""


def run_script(lab, code, **settings):
    (lab.folder / "script.py").write_text(TOP + textwrap.dedent(code))
    done = lab.run("script.py", cwd=lab.folder, **settings)
    assert done.returncode == 0, done.stderr
    assert (lab.folder / "tops").read_text() == "ran"
    return done


def printed_by(lab, code):
    return run_script(lab, code).stdout.splitlines()
