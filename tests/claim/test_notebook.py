"""In a real Jupyter kernel."""

import nbclient
import nbformat
import pytest
from jupyter_client import KernelManager

from testbed.kernel import Kernel
from testbed.lab import ROOT, eventually
from testbed.standin import GiB

pytestmark = pytest.mark.filterwarnings("ignore")  # Jupyter's own, about its paths and sockets.


@pytest.fixture
def lab(build):
    return build(1)


@pytest.fixture
def kernel(lab):
    kernel = Kernel(lab)
    yield kernel
    kernel.close()


def test_a_cell_can_be_run_again_and_a_restart_frees_the_lease(lab, kernel):
    cell = "import gpusession; dev = gpusession.acquire('{}', label='<b>$x$'); dev"
    for size in (4, 4, 8, 2):
        shown = kernel.run(cell.format(f"{size}GiB"))["execute_result"]["data"]
        assert [lease["memory"] for lease in lab.leases()] == [size * GiB]
        kernel.run("from testbed.standin import cuda; cuda.context()")
    table = kernel.run("gpusession.status()")["execute_result"]["data"]
    for data in (shown, table):
        assert "<td>&lt;b&gt;<span>$</span>x" in data["text/html"]
        assert "2.0 GiB" in data["text/plain"]
    kernel.manager.restart_kernel()
    eventually(lambda: not lab.leases())


def test_waiting_shows_in_place_and_an_interrupt_is_clean(lab, kernel):
    holder = lab.holder("label='bert'")

    def interrupt(message):
        if message["msg_type"] == "display_data":
            kernel.manager.interrupt_kernel()

    outputs = kernel.run("import gpusession, time; gpusession.acquire(0.5)", interrupt)
    assert "bert" in outputs["display_data"]["data"]["text/plain"]
    assert outputs["error"]["ename"] == "KeyboardInterrupt"
    assert lab.status()["queue"] == []
    outputs = kernel.run(
        "gpusession.acquire(0.5)", lambda m: m["msg_type"] == "display_data" and holder.kill()
    )
    assert "got 50%" in outputs["update_display_data"]["data"]["text/plain"]


def test_the_example_notebook(lab):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    manager = KernelManager(transport="ipc", ip=str(lab.folder / "kernel"))
    nbclient.NotebookClient(notebook, km=manager, timeout=60).execute(env=lab.env, cleanup_kc=True)
    progress, results = (output["data"]["text/plain"] for output in notebook.cells[4].outputs)
    assert "3/3" in progress
    assert results == "[(0.1, 0), (0.01, 0), (0.001, 0)]"


@pytest.mark.slow
def test_an_idle_notebook_is_told_at_its_next_cell(lab):
    lab.env |= {"GPUSESSION_IDLE": "1s", "JPY_SESSION_NAME": "/home/lab/plots.ipynb"}
    kernel = Kernel(lab)
    try:
        kernel.run("import gpusession, time; dev = gpusession.acquire(0.5)")
        eventually(lambda: lab.leases()[0]["idle_seconds"])
        assert lab.leases()[0]["label"] == "plots.ipynb"
        assert "has been idle" in eventually(lambda: kernel.run("pass").get("stream"))["text"]
        assert "stream" not in kernel.run("pass")
    finally:
        kernel.close()


def test_an_error_before_a_session_is_not_counted_against_it(lab, kernel):
    kernel.run("import gpusession; from testbed.capped import *")
    for size in (50, 1, 1):
        kernel.run(f"with gpusession.acquire('auto'): need({size})")
    assert [job["state"] for job in lab.history()] == ["failed", "done", "done"]
    assert lab.history()[-1]["memory"] < 3 * GiB
