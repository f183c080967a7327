"""Old interpreters and frameworks, none of which has gpusession, under ``gpusession run``.

The `legacy` nox session installs them, and names the interpreters in PYTHON27 and PYTHON37.
"""

import os
import sys

import pytest

from testbed.standin import GiB, Gpu, MiB, build as libraries
from tests.doctor.test_doctor import doctor

TURING = Gpu(capability=(7, 5))
TENSORFLOW = """
import tensorflow as tf
with tf.device("/GPU:0"):
    block = tf.raw_ops.Empty(shape=[2**28], dtype=tf.float32)
config = tf.ConfigProto(gpu_options=tf.GPUOptions(per_process_gpu_memory_fraction=0.9))
session = tf.Session(config=config)
session.run(block.op)
print([int(d.memory_limit_bytes) for d in session.list_devices() if d.device_type == "GPU"])
"""
# Theano's own back end needs kernels, so this starts CUDA on the device that Theano has read.
THEANO = """
import ctypes, theano
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
ordinal = int(theano.config.device[-1])
failed = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
read = theano.config
print("%s %d %s %.2f" % (read.device, failed, read.floatX, read.gpuarray.preallocate))
"""


@pytest.fixture(params=["PYTHON27", "PYTHON37"])
def python(request):
    return os.environ.get(request.param) or pytest.skip(f"{request.param} is not set")


def test_it_starts_cleanly_with_the_pin_and_its_own_sitecustomize(build, python):
    lab = build(2)
    (lab.folder / "sitecustomize.py").write_text("MINE = 7")
    code = "import os, sitecustomize as s; print(os.environ['CUDA_VISIBLE_DEVICES'] + str(s.MINE))"
    path = f"{lab.folder}{os.pathsep}{lab.env['PYTHONPATH']}"
    done = lab.command("run", "--devices", "1", python, "-c", code, PYTHONPATH=path)
    assert done.stdout == "17\n"
    assert len(done.stderr.splitlines()) == 1
    assert len(lab.command("run", python, "-c", "pass").stderr.splitlines()) == 1


def test_tensorflow_1_gets_the_cap(build, python):
    lab = build(TURING, TURING, runtime=True)
    done = lab.command(
        "run", "--mem", "8G", "--devices", "1", python, "-c", TENSORFLOW, LD_PRELOAD=""
    )
    assert done.stdout == f"[{7 * GiB}]\n"
    assert lab.machine.peak(0) == 0
    assert GiB < lab.machine.peak(1) < 2 * GiB


def test_theano_lands_on_the_second_exclusive_card_at_the_first_try(build, python):
    lab = build(Gpu(mode="exclusive"), Gpu(mode="exclusive"))
    lab.outsider(0, 0)
    flags = (
        f"device=cuda1,floatX=float32,gpuarray.preallocate=0.9,cxx=,base_compiledir={lab.folder}"
    )
    done = lab.command("run", "--mem", "8G", python, "-c", THEANO, THEANO_FLAGS=flags)
    assert done.stdout == "cuda0 0 float32 0.29\n"
    assert "not held to the budget" in done.stderr
    assert lab.machine.peak(1) == 500 * MiB
    assert lab.machine.refusals == 0


def test_pytorch_before_2_10_gets_the_cap(build):
    code = """
import torch
blocks = []
try:
    while True:
        blocks.append(torch.empty(2**26, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    print(torch.__version__ < "2.10", len(blocks) * 2**26)
"""
    preload = str(libraries.runtime() / libraries.PRELOAD_12)
    lab = build(1, runtime=True)
    done = lab.command("run", "--mem", "8G", sys.executable, "-c", code, LD_PRELOAD=preload)
    old, filled = done.stdout.split()
    assert old == "True"
    assert 7 * GiB - 64 * MiB <= int(filled) <= 7 * GiB


def test_the_old_build_is_refused_before_the_job_starts(build, python):
    lab = build(Gpu(name="RTX 3090"), runtime=True)
    script = lab.folder / "train.py"
    script.write_text("print('begun')\n" + TENSORFLOW)
    done = lab.command("run", python, script)
    assert done.returncode == 125
    assert done.stdout == ""
    for text in ("TensorFlow 1.15", "CUDA 10.0", "RTX 3090", "CUDA 11.1 or later"):
        assert text in done.stderr
    indirect = lab.command("run", "sh", "-c", f"{python} {script}")
    assert "IncompatibleError: TensorFlow 1.15" in indirect.stderr
    code, found = doctor(lab, "--python", python)
    assert code == 1
    assert "RTX 3090" in found["error arch_mismatch"]


def test_the_old_build_is_given_the_card_that_it_can_use(build, python):
    lab = build(Gpu(), TURING, runtime=True)
    done = lab.command("run", python, "-c", TENSORFLOW, LD_PRELOAD="")
    assert done.returncode == 0
    assert lab.machine.peak(0) == 0
    assert lab.machine.peak(1) > GiB
