"""``park_after`` in a real Jupyter kernel, and in IPython's own shell."""

import contextlib

import psutil
import pytest

from gpusession import InvalidRequestError
from testbed.kernel import Kernel
from testbed.lab import eventually
from testbed.standin import GiB, MiB

START = (
    """
import asyncio, gpusession, ipykernel.comm, subprocess, sys, threading, time
from testbed.standin import MiB, cuda

class Tensor:
    """
    + '"""Any look at it calls CUDA."""'
    + """
    def __repr__(self):
        return str(cuda.synchronize())
    def __dir__(self):
        return [repr(self)]

dev = gpusession.acquire("20GiB", park_after="0.2s")
cuda.context()
pointer, tensor, clicks = cuda.alloc(500 * MiB), Tensor(), []
widget = ipykernel.comm.Comm(target_name="widget", comm_id="button")
widget.on_msg(lambda message: clicks.append(repr(tensor)))
"""
)


@pytest.fixture
def kernel(lab):
    kernel = Kernel(lab)
    assert "error" not in kernel.run(START)
    yield kernel
    kernel.close()


def value(kernel, code):
    return kernel.run(code)["execute_result"]["data"]["text/plain"]


def until_removed(gate):
    """Code that makes this file, and runs for as long as it is there."""
    return (
        f"import os; open({str(gate)!r}, 'w').close()\n"
        f"while os.path.exists({str(gate)!r}): time.sleep(0.02)\n"
    )


def test_it_parks_for_a_waiter_and_the_next_cell_goes_ahead_of_all_others(lab, kernel):
    assert (lab.leases()[0]["can_park"], lab.machine.parks) == (True, 0)
    urgent, later = lab.colleague("label='urgent'"), lab.waiter()
    assert lab.machine.used(0) == 0
    eventually(lambda: ("parked", 1) in [(j["state"], j["parks"]) for j in lab.history()])

    def interrupt(message):
        if message["msg_type"] == "display_data":
            kernel.manager.interrupt_kernel()

    outputs = kernel.run("clicks.append('ran')", interrupt)
    assert "urgent" in outputs["display_data"]["data"]["text/plain"]
    assert outputs["error"]["ename"] == "KeyboardInterrupt"
    eventually(lambda: len(lab.status()["queue"]) == 1)

    assert value(kernel, "%%parked\nsaved = 7\nclicks, dev.memory") == f"([], {20 * GiB})"
    for child in psutil.Process(kernel.manager.provisioner.pid).children():
        if "relay" in " ".join(child.cmdline()):
            child.kill()
    assert value(kernel, "%%parked\nlen(gpusession.status().gpus)") == "1"
    assert "cannot be changed" in kernel.run("%%parked\ndev.release()")["error"]["evalue"]
    # Otherwise it would be parked for `later` 0.2 s after this cell.
    cell = "dev = gpusession.acquire(park_after='1h'); cuda.work(pointer), saved"
    outputs = kernel.run(cell, lambda m: m["msg_type"] == "display_data" and urgent.kill())
    assert outputs["execute_result"]["data"]["text/plain"] == "(None, 7)"
    assert "was parked at" in outputs["stream"]["text"]
    assert (lab.machine.used(0), later.done()) == (1000 * MiB, False)


def test_an_editors_questions_neither_hang_nor_crash_it(lab, kernel):
    urgent, client = lab.colleague(), kernel.client
    ask = {"reply": True, "timeout": 30}
    assert client.complete("tensor.", **ask)["content"]["matches"] == []
    assert not client.inspect("tensor", **ask)["content"]["found"]
    for options in ({"silent": True}, {"store_history": False}):
        # Otherwise the kernel aborts the cells that come just after its reply.
        reply = client.execute("repr(tensor)", stop_on_error=False, **options, **ask)
        assert reply["content"]["status"] == "error"
    viewer = {"type": "request", "seq": 1, "command": "inspectVariables", "arguments": {}}
    client.control_channel.send(client.session.msg("debug_request", viewer))
    assert client.get_control_msg(timeout=30)["content"]["success"] is False
    client.shell_channel.send(client.session.msg("comm_msg", {"comm_id": "button", "data": {}}))
    assert value(kernel, "%%parked\nclicks") == "[]"

    urgent.kill()
    eventually(lambda: client.inspect("tensor", **ask)["content"]["found"])
    assert value(kernel, "clicks") == "['None']"


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("threading.Thread(target=time.sleep, args=[99], name='loader').start()", "'loader'"),
        ("task = asyncio.create_task(asyncio.sleep(99))", "asyncio task"),
        ("asyncio.get_running_loop().call_later(99, print)", "a timer"),
        ("cuda.managed(MiB)", "managed memory"),
        ("import _thread; _thread.start_new(lambda: time.sleep(99), ())", "one of its threads"),
        (
            "from IPython.lib import backgroundjobs\n"
            "backgroundjobs.BackgroundJobManager().new(time.sleep, 99)",
            "its thread",
        ),
        ("import signal; signal.alarm(999)", "its alarm"),
        ("server = await asyncio.start_server(print, '127.0.0.1')", "a server"),
        ("get_ipython().kernel.control_handlers['comm_msg'] = print", "its editor"),
        ("child = subprocess.Popen(['cat'], stdin=-1)", "its child process"),
        (
            "import multiprocessing\n"
            "context = multiprocessing.get_context('forkserver')\n"
            "context.Process(target=time.sleep, args=[99], daemon=True).start()",
            "its child process",
        ),
        (
            "code = 'from testbed.standin import cuda; cuda.context(); print(1); input()'\n"
            "child = subprocess.Popen([sys.executable, '-uc', code], stdin=-1, stdout=-1)\n"
            "child.stdout.readline()",
            "another of its processes",
        ),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.slow
def test_one_that_might_use_the_gpu_is_not_parked(lab, kernel, code, why):
    kernel.run(code)
    waiter = lab.waiter()
    eventually(lambda: not lab.leases()[0]["can_park"])
    said = eventually(lambda: kernel.run("cuda.work(pointer)").get("stream"))["text"]
    assert (why in said, waiter.done(), lab.machine.parks) == (True, False, 0)


@pytest.mark.slow
def test_it_is_not_parked_while_a_cell_runs_and_can_shut_down_when_it_is(lab, kernel):
    kernel.client.execute(until_removed(gate := lab.folder / "gate"))
    eventually(gate.exists)
    waiter = lab.waiter()
    assert not waiter.done(3)
    gate.unlink()
    assert waiter.result() == 0
    kernel.client.shutdown()
    eventually(lambda: not kernel.manager.is_alive())
    assert len(lab.leases()) == 1


@pytest.mark.slow
def test_a_cell_inside_the_first_one_does_not_end_that(lab):
    (lab.folder / "setup.ipy").write_text(START)
    with contextlib.closing(Kernel(lab)) as kernel:
        rest = until_removed(gate := lab.folder / "gate") + "cuda.synchronize()"
        kernel.client.execute(f"%run {lab.folder}/setup.ipy\n{rest}")
        eventually(gate.exists)
        waiter = lab.waiter()
        assert not waiter.done(2)
        gate.unlink()
        assert waiter.result() == 0


FORK_SERVER = "import multiprocessing; pool = multiprocessing.get_context('forkserver').Pool(1)\n"


@pytest.mark.slow
def test_the_fork_server_of_a_closed_pool_does_not_keep_it_from_parking(lab, kernel):
    assert "error" not in kernel.run(FORK_SERVER + "pool.close(); pool.join()")
    lab.colleague("timeout=20")
    assert lab.machine.parks == 1


def test_a_kernel_without_the_requests_that_it_guards_is_refused(lab):
    with pytest.raises(InvalidRequestError, match="ipykernel 6 or later"):
        lab.process()("""
            from IPython import InteractiveShell
            InteractiveShell.instance().kernel = object()
            acquire(park_after="15m")
        """)


def test_an_empty_request_runs_none_of_the_users_hooks(lab, kernel):
    kernel.run("get_ipython().events.register('post_execute', lambda: cuda.synchronize())")
    lab.colleague()
    reply = kernel.client.execute("", silent=True, reply=True, timeout=30)
    assert reply["content"]["status"] == "ok"


def test_in_ipythons_own_shell(lab):
    shell = lab.process()
    shell(
        f"from IPython import InteractiveShell; shell = InteractiveShell.instance()\n"
        f"shell.run_cell({START!r}); None"
    )
    urgent = lab.colleague()
    assert shell("shell.run_cell('%%parked\\n6 * 7').result") == 42
    shell.wait_in_line("shell.run_cell('repr(tensor)').result")
    urgent.kill()
    assert shell.result() == "None"


def test_elsewhere_it_is_refused_with_the_alternative(lab):
    with pytest.raises(InvalidRequestError, match="--priority low"):
        lab.colleague("park_after='15m'")
    assert lab.files() == []
