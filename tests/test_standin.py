"""The stand-in driver behaves as the real one does; every other test relies on that."""

import importlib.util
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from testbed.lab import TESTBED
from testbed.standin import GiB, Gpu, Machine, MiB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a Linux library")

CONTEXT = 500 * MiB
PRELUDE = """
import ctypes, os, sys
from testbed.standin import GiB, MiB, cuda

def code(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return error.code if isinstance(error, cuda.CudaError) else error.value
    return 0

def say(*values):
    print(*values, flush=True)
    sys.stdin.readline()
"""
NVML = "import pynvml as nv; nv.nvmlInit(); card = nv.nvmlDeviceGetHandleByIndex\n"


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


class Child(subprocess.Popen):
    """A process that pauses at each `say` until the test moves it on."""

    def hear(self):
        return self.stdout.readline().strip()

    def resume(self):
        self.stdin.write("\n")
        self.stdin.flush()


@pytest.fixture
def start():
    children = []

    def start(machine, *parts, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        env |= {**machine.env, "PYTHONPATH": str(TESTBED.parent), **variables}
        command = [sys.executable, "-c", PRELUDE + "".join(map(textwrap.dedent, parts))]
        pipe = subprocess.PIPE
        children.append(Child(command, env=env, stdin=pipe, stdout=pipe, text=True))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def test_memory_is_seen_by_others_and_ends_with_its_holder(tmp_path, start):
    machine = Machine(tmp_path, [Gpu(display=100 * MiB)])
    holder = start(machine, "cuda.context(); cuda.free(cuda.alloc(2 * GiB)); say(cuda.alloc(GiB))")
    holder.hear()
    holder.send_signal(signal.SIGSTOP)
    report = """
        new = nv.nvmlDeviceGetMemoryInfo(card(0), nv.nvmlMemory_v2)
        old = nv.nvmlDeviceGetMemoryInfo(card(0))
        (process,) = nv.nvmlDeviceGetComputeRunningProcesses(card(0))
        say(new.used // MiB, old.used // MiB, process.pid, process.usedGpuMemory // MiB)
    """
    assert start(machine, NVML, report).hear() == f"1624 1880 {holder.pid} 1524"
    assert machine.processes(0) == {holder.pid: GiB + CONTEXT}
    holder.kill()
    holder.wait()
    assert machine.used(0) == 100 * MiB
    assert machine.peak(0) == 2 * GiB + CONTEXT + 100 * MiB


def test_racing_processes_get_exactly_what_fits(tmp_path, start):
    machine = Machine(tmp_path, [Gpu(20 * GiB, reserved=0)], context=0)
    greedy = """
        cuda.context()
        say()
        blocks = 0
        while not code(cuda.alloc, MiB):
            blocks += 1
        say(blocks)
    """
    children = [start(machine, greedy) for _ in range(6)]
    for child in children:
        child.hear()
    for child in children:
        child.resume()
    assert sum(int(child.hear()) for child in children) * MiB == 20 * GiB
    assert machine.used(0) == 20 * GiB
    assert machine.refusals == 6


def test_a_forked_child_has_no_driver_and_keeps_no_memory_alive(tmp_path, start):
    machine = Machine(tmp_path, [Gpu()])
    fork = """
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        probe = lambda: driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        before = probe()
        cuda.context()
        after = probe()
        if os.fork() == 0:
            say(before, after, probe(), code(cuda.init), code(card, 0), code(nv.nvmlInit))
    """
    parent = start(machine, NVML, fork)
    assert parent.hear() == "3 0 3 3 1 0"
    parent.wait()
    assert machine.used(0) == 0


@pytest.mark.parametrize(("linger", "left"), [(600, CONTEXT), (0.2, 0)])
def test_memory_can_linger_after_a_death(tmp_path, start, linger, left):
    machine = Machine(tmp_path, [Gpu()], linger=linger)
    holder = start(machine, "cuda.context(); say()")
    holder.hear()
    holder.kill()
    holder.wait()
    assert machine.processes(0) == {}
    time.sleep(0.2)
    assert machine.used(0) == left


@pytest.mark.parametrize(("mode", "codes"), [("exclusive", "0 46"), ("prohibited", "46 46")])
def test_compute_modes(tmp_path, start, mode, codes):
    machine = Machine(tmp_path, [Gpu(mode=mode)])
    assert [start(machine, "say(code(cuda.context))").hear() for _ in range(2)] == codes.split()
    assert machine.refusals == (mode == "exclusive")


def test_the_device_list_is_read_as_the_real_driver_reads_it(tmp_path, start):
    machine = Machine(tmp_path, [Gpu(), Gpu(lost=True), Gpu(speed=1)])
    first, _, fast = machine.uuids

    def seen(value, **variables):
        script = "say(code(cuda.init) or ' '.join(cuda.visible()))"
        return start(machine, script, CUDA_VISIBLE_DEVICES=value, **variables).hear()

    def plain(*uuids):
        return " ".join(uuid[4:].replace("-", "") for uuid in uuids)

    for value in ["0,7", " 0", "0 ", "0,", "0x", fast, fast[:6], fast.upper()]:
        assert seen(value) == plain(fast), value
    for value in ["7,0", "-1", "", "all", "NoDevFiles", "'0'", fast[4:]]:
        assert seen(value) == "100", value
    assert seen("0,0") == "101"
    assert seen("0,1") == plain(fast, first)
    assert seen("0,1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == plain(first, fast)

    retry = "code(cuda.init); del os.environ['CUDA_VISIBLE_DEVICES']; say(len(cuda.visible()))"
    assert start(machine, retry, CUDA_VISIBLE_DEVICES="").hear() == "2"


def test_mig_slices_have_memory_of_their_own(tmp_path, start):
    machine = Machine(tmp_path, [Gpu(mig=(GiB, 4 * GiB))])
    small, large = machine.slices(0)
    script = """
        cuda.context()
        piece = nv.nvmlDeviceGetMigDeviceHandleByIndex(card(0), 1)
        say(nv.nvmlDeviceGetUUID(piece), nv.nvmlDeviceGetMemoryInfo(piece).used,
            code(cuda.alloc, 4 * GiB), code(nv.nvmlDeviceGetMemoryInfo, card(0)))
    """
    child = start(machine, NVML, script, CUDA_VISIBLE_DEVICES=large)
    assert child.hear() == f"{large} {CONTEXT} 2 4"
    assert [machine.used(gpu) for gpu in (0, small, large)] == [CONTEXT, 0, CONTEXT]


PROCESSES = "nv.nvmlDeviceGetComputeRunningProcesses(card(0))"
MEMORY_V2 = "code(nv.nvmlDeviceGetMemoryInfo, card(0), nv.nvmlMemory_v2)"


@pytest.mark.parametrize(
    ("options", "question", "answer"),
    [
        ({"pids": "hidden"}, PROCESSES, "[]"),
        ({"pids": "foreign"}, f"os.path.exists('/proc/%d' % {PROCESSES}[0].pid)", "False"),
        ({"process_memory": False}, f"{PROCESSES}[0].usedGpuMemory", "None"),
        ({"process_list": False}, f"code(lambda: {PROCESSES})", "3"),
        ({"missing": ["nvmlDeviceGetMemoryInfo_v2"]}, MEMORY_V2, "13"),
        ({"unsupported": ["nvmlDeviceGetMemoryInfo_v2"]}, MEMORY_V2, "3"),
        ({}, "code(card, 3), code(nv.nvmlDeviceGetMemoryInfo, card(2))", "15 3"),
        ({}, "[nv.nvmlDeviceGetP2PStatus(card(0), card(i), 2) for i in (1, 2)]", "[0, 5]"),
        ({}, "[nv.nvmlDeviceGetTopologyCommonAncestor(card(0), card(1))]", "[50]"),
        ({}, "[nv.nvmlDeviceGetTopologyCommonAncestor(card(0), card(2))]", "[10]"),
    ],
)
def test_what_nvml_answers(tmp_path, start, options, question, answer):
    gpus = [Gpu(nvlink=0, switch=0), Gpu(nvlink=0), Gpu(switch=0, unified=True), Gpu(lost=True)]
    machine = Machine(tmp_path, gpus, **options)
    assert start(machine, NVML, f"cuda.context(); say({question})").hear() == answer


def test_a_broken_driver(tmp_path, start):
    machine = Machine(tmp_path, [Gpu()], init_error=18)
    script = "import pynvml; say(code(pynvml.nvmlInit), code(cuda.init))"
    assert start(machine, script).hear() == "18 803"


@needs("tensorflow")
@pytest.mark.parametrize(
    "script",
    [
        "tensor = empty()",
        "with tf.Graph().as_default(): session = tf.compat.v1.Session(); session.run(empty().op)",
        """
        server = tf.distribute.Server({"worker": ["127.0.0.1:0"]})
        with tf.Graph().as_default():
            tf.compat.v1.Session(server.target).run(empty().op)
        """,
    ],
    ids=["eager", "session", "server"],
)
def test_tensorflow_allocates(tmp_path, start, script):
    machine = Machine(tmp_path, [Gpu(8 * GiB)], runtime=True)
    setup = """
        import tensorflow as tf
        def empty():
            with tf.device("/GPU:0"):
                return tf.raw_ops.Empty(shape=[GiB // 4], dtype=tf.float32)
    """
    child = start(machine, setup, script, "\nsay('ready')", TF_FORCE_GPU_ALLOW_GROWTH="true")
    assert child.hear() == "ready"
    assert GiB <= machine.used(0) - CONTEXT < 3 * GiB
    addresses = {socket.laddr.ip for socket in psutil.Process(child.pid).net_connections()}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@needs("torch")
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_pytorch_allocates_up_to_its_cap(tmp_path, start, settings):
    machine = Machine(tmp_path, [Gpu(8 * GiB)], runtime=True)
    script = """
        import torch
        torch.cuda.set_per_process_memory_fraction(0.25)
        tensor = torch.empty(GiB, dtype=torch.uint8, device="cuda")
        try:
            torch.empty_like(tensor)
        except torch.OutOfMemoryError:
            say(torch.cuda.memory_reserved())
        del tensor
        torch.cuda.empty_cache()
        say()
    """
    child = start(machine, script, PYTORCH_CUDA_ALLOC_CONF=settings)
    reserved = int(child.hear())
    assert reserved == machine.used(0) - CONTEXT
    assert reserved >= GiB
    child.resume()
    child.hear()
    assert machine.used(0) == CONTEXT
    assert machine.refusals == 0
