"""The real TensorFlow wheel, running its GPU allocator on the stand-in driver."""

import sys

import pytest

from gpusession import ReselectionError
from testbed import wrong_cublas
from testbed.lab import ROOT
from testbed.standin import GiB, Gpu, MiB
from tests.doctor.test_doctor import doctor

IMPORT = """
import tensorflow as tf
v1 = tf.compat.v1

def empty(nbytes, gpu=0):
    with tf.device(f"/GPU:{gpu}"):
        return tf.raw_ops.Empty(shape=[nbytes // 4], dtype=tf.float32)

def fits(run, nbytes):
    try:
        run(nbytes)
    except tf.errors.ResourceExhaustedError:
        return False
    return True

def in_a_session(nbytes, target="", config=None):
    with tf.Graph().as_default():
        v1.Session(target, config=config).run(empty(nbytes).op)
"""
GREEDY = "v1.ConfigProto(gpu_options=v1.GPUOptions(per_process_gpu_memory_fraction=0.9))"
WAYS_TO_START = {
    "eager": "run = empty",
    "memory growth": """
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
        run = empty
    """,
    "larger logical device": """
        gpu, = tf.config.list_physical_devices("GPU")
        large = tf.config.LogicalDeviceConfiguration(20001)
        tf.config.set_logical_device_configuration(gpu, [large])
        run = empty
    """,
    "session with a config": f"run = lambda nbytes: in_a_session(nbytes, config={GREEDY})",
    "device listing": """
        from tensorflow.python.client import device_lib
        device_lib.list_local_devices()
        run = in_a_session
    """,
}


@pytest.fixture
def lab(build):
    lab = build(2, runtime=True)
    lab.env["TF_CPP_MIN_LOG_LEVEL"] = "3"
    return lab


def check_capped(lab, job, gpu=0):
    budget = job("dev.memory")
    assert job(f"fits(run, {budget - GiB - 64 * MiB})")
    assert not job(f"fits(run, {budget - 512 * MiB})")
    assert budget - GiB < lab.machine.peak(gpu) <= budget


def test_without_a_session_it_takes_every_card(lab):
    lab.process()(IMPORT + "x = empty(MiB)")
    assert lab.machine.used(0) > 20 * GiB
    assert lab.machine.used(1) > 0


@pytest.mark.parametrize("way", WAYS_TO_START)
def test_the_cap_holds_however_it_starts(lab, way):
    job = lab.holder("0.3, devices=[1]")  # Not a whole number of pages.
    job(IMPORT)
    job(WAYS_TO_START[way])
    job("run(MiB); None")
    assert lab.machine.used(1) < GiB
    check_capped(lab, job, gpu=1)
    assert lab.machine.peak(0) == 0
    assert ("scaled down" in job.said) == (way == "larger logical device")


def test_imported_first_with_keras_and_no_growth(lab):
    job = lab.process()
    job(IMPORT + "import keras; run = empty; dev = acquire('8GiB', growth=False)")
    assert lab.machine.used(0) == 7 * GiB + 500 * MiB
    assert job("dev.tensorflow.name") == "/device:GPU:0"
    check_capped(lab, job)
    assert "gpusession" not in job.said


def test_a_smaller_fraction_of_the_users_is_kept(lab):
    job = lab.holder("'8GiB'")
    job(
        IMPORT
        + "config = v1.ConfigProto(); config.gpu_options.per_process_gpu_memory_fraction = 0.1"
    )
    assert not job("fits(lambda nbytes: in_a_session(nbytes, config=config), 3 * GiB)")
    assert job("config.gpu_options.allow_growth") is False


def test_unlike_cards_each_get_their_own_cap(build):
    lab = build(Gpu(), Gpu(12 * GiB, "small"), runtime=True)
    job = lab.holder("0.3, count=2, growth=False", TF_CPP_MIN_LOG_LEVEL="3")
    job(IMPORT + "x = empty(MiB, 0), empty(MiB, 1)")
    for gpu, budget in enumerate(job("[gpu.memory for gpu in dev.gpus]")):
        assert budget - 600 * MiB < lab.machine.used(gpu) <= budget


def test_listing_devices_first_binds_the_process(lab):
    listing = IMPORT + "tf.config.list_physical_devices('GPU'); dev = acquire('8GiB'); run = empty"
    with pytest.raises(ReselectionError, match="TensorFlow"):
        lab.process()(listing)
    job = lab.process(CUDA_VISIBLE_DEVICES="0")
    job(listing)
    check_capped(lab, job)
    assert "gpusession" not in job.said


def test_a_pool_made_before_the_claim_is_reported(lab):
    job = lab.process(CUDA_VISIBLE_DEVICES="0", TF_FORCE_GPU_ALLOW_GROWTH="true")
    job(IMPORT + "in_a_session(MiB); dev = acquire('8GiB')")
    assert "TensorFlow is not held to the budget" in job.said


def test_an_allocator_that_ignores_the_limit_is_reported(lab):
    job = lab.holder("'8GiB'", TF_GPU_ALLOCATOR="cuda_malloc")
    job(IMPORT + "x = empty(MiB)")
    assert "TF_GPU_ALLOCATOR=cuda_malloc ignores the limit" in job.said


def test_its_pool_outlasts_a_shrink_and_a_release(lab):
    job = lab.holder("'8GiB', devices=[0]")
    job(IMPORT + "x = empty(4 * GiB); dev.resize('2GiB')")
    assert "stays at 8.0 GiB" in job.said
    assert [lease["memory"] for lease in lab.leases()] == [8 * GiB]
    assert job("dev.memory") == 8 * GiB
    job("del x; dev.release()")
    assert lab.status()["gpus"][0]["available"] < 20 * GiB
    assert job("acquire('2GiB').memory") == 8 * GiB


def test_release_before_it_starts_removes_the_hooks(lab):
    job = lab.holder("'4GiB'")
    job(IMPORT + "dev.release(); x = empty(6 * GiB)")
    assert lab.machine.used(0) > 20 * GiB


def test_a_simulated_session_runs_on_the_cpu(lab):
    job = lab.holder("0.5", GPUSESSION_SIMULATE="1x8GiB")
    assert job(IMPORT + "dev.tensorflow.device_type, tf.config.list_physical_devices('GPU')") == (
        "CPU",
        [],
    )


def test_an_unmodified_script_under_run(lab):
    script = IMPORT + "print(fits(empty, 6 * 2**30), fits(empty, 15 * 2**29))"
    assert lab.command("run", "--mem", "8G", sys.executable, "-c", script).stdout == "True False\n"


def test_the_keras_example(lab):
    done = lab.run(ROOT / "examples/train_keras.py", GPUSESSION_SIMULATE="1x24GiB")
    assert done.stdout == "slope 3.00 on simulated GPU\n"


def test_doctor_names_a_wrong_cublas_that_is_first_on_the_library_path(lab):
    """No kernel runs on the stand-in, so the product fails here whatever the library."""
    library = wrong_cublas.build(lab.folder, "libcublas.so.12")
    code, found = doctor(lab, LD_LIBRARY_PATH=f"{library.parent}:{lab.env['LD_LIBRARY_PATH']}")
    assert code == 1
    assert f"cuBLAS 10.1.243 from {library}; it expects 12.5" in found["error library_mismatch"]


SERVER = """
server = {kind}.Server({{"worker": ["127.0.0.1:0"]}}, config={config})
run = lambda nbytes: in_a_session(nbytes, server.target, {modest})
run(MiB); None
"""
MODEST = "v1.ConfigProto(gpu_options=v1.GPUOptions(per_process_gpu_memory_fraction=0.4))"


def test_two_servers_without_gpusession_fail_although_their_sessions_are_modest(build):
    lab = build(Gpu(8 * GiB), runtime=True, context=200 * MiB)
    start = IMPORT + SERVER.format(kind="v1.train", config=None, modest=MODEST)
    first, second = (lab.process(TF_CPP_MIN_LOG_LEVEL="3") for _ in range(2))
    first(start)
    assert lab.machine.used(0) > 6 * GiB
    second(start)
    assert not second("fits(run, 2 * GiB)")


def test_two_servers_with_it_both_stay_in_their_budgets(build):
    lab = build(Gpu(8 * GiB), runtime=True, context=200 * MiB)
    jobs = []
    for kind, config in (("v1.train", None), ("tf.distribute", GREEDY)):
        jobs.append(lab.holder("0.5", TF_CPP_MIN_LOG_LEVEL="3"))
        jobs[-1].start(IMPORT + SERVER.format(kind=kind, config=config, modest=MODEST))
    for job in jobs:
        job.result()
        job.start("fits(run, 2 * GiB), fits(run, 3 * GiB + 512 * MiB)")
    assert [job.result() for job in jobs] == [(True, False)] * 2
    for job in jobs:
        assert lab.machine.processes(0)[job.pid] <= job("dev.memory")
    assert lab.machine.refusals == 0


def test_the_two_server_example(build):
    lab = build(Gpu(8 * GiB), runtime=True)
    done = lab.run(ROOT / "examples/two_servers.py", TF_CPP_MIN_LOG_LEVEL="3")
    assert done.stdout.count("holds 1 GiB") == 2, done.stderr
    assert done.returncode == 0, done.stderr
    assert 2 * GiB < lab.machine.peak(0) < 8 * GiB


def test_auto_takes_its_high_water_mark_and_knows_its_error(lab):
    for sizes in ((1, 2, 3), (6,)):
        code = IMPORT + f"for n in {sizes}: empty(n * 2**30)"
        done = lab.command("run", "--mem", "auto", sys.executable, "-c", code)
        assert done.returncode == 0, done.stderr
    assert [(job["peak"] // GiB, job["attempts"]) for job in lab.history()] == [(3, 1), (6, 2)]
