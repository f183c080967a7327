"""A process that runs the code it is sent, so that a test can drive it step by step.

CUDA's state cannot be reset, so each test needs processes of its own. Results and errors come back
pickled, on a pipe of their own.
"""

import ast
import os
import pickle
import signal
import sys
import traceback


def _run(code, names):
    """Like a notebook cell: the value of the last line, if that is an expression."""
    block = ast.parse(code)
    last = block.body.pop() if isinstance(block.body[-1], ast.Expr) else None
    exec(compile(block, "<test>", "exec"), names)
    return eval(compile(ast.Expression(last.value), "<test>", "eval"), names) if last else None


def serve(commands, answers):
    names = sys.modules["__main__"].__dict__  # So that forked workers can find its functions.
    while True:
        try:
            code = pickle.load(commands)
        except EOFError:
            return
        try:
            value = _run(code, names)
            answer = True, repr(value) if type(value).__name__ == "Session" else value
            data = pickle.dumps(answer)
        except SystemExit:
            raise
        except BaseException as error:
            traceback.print_exc(file=sys.stdout)
            sys.stdout.flush()
            foreign = type(error).__module__.partition(".")[0] not in _KNOWN_TO_TESTS
            data = pickle.dumps((False, RuntimeError(repr(error)) if foreign else error))
        answers.write(data)
        answers.flush()


_KNOWN_TO_TESTS = ("builtins", "concurrent", "gpusession", "testbed")

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    for fd in sys.argv[1:]:
        os.set_inheritable(int(fd), False)
    with open(int(sys.argv[1]), "rb") as commands, open(int(sys.argv[2]), "wb") as answers:
        serve(commands, answers)
