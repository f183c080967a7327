"""A process that runs each line of JSON on its stdin as code, and answers with a line of JSON."""

import ast
import json
import sys

PRELUDE = """
import ctypes, os, subprocess, sys, time
import gpusession
from gpusession import acquire, status

def start_cuda():
    return ctypes.CDLL("nvcuda.dll").cuInit(0)
"""


def run(code, names):
    """Run code as a notebook cell, and return the value of its last line if it has one."""
    block = ast.parse(code)
    last = block.body.pop() if isinstance(block.body[-1], ast.Expr) else None
    exec(compile(block, "<test>", "exec"), names)
    return eval(compile(ast.Expression(last.value), "<test>", "eval"), names) if last else None


if __name__ == "__main__":
    names = {}
    run(PRELUDE, names)
    for line in sys.stdin:
        try:
            answer = {"value": run(json.loads(line), names)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer, default=repr), flush=True)
