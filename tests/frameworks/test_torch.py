"""The real PyTorch wheel, running its caching allocator on the stand-in driver."""

import contextlib
import subprocess
import sys
import textwrap

import pytest

from gpusession import ReselectionError
from testbed import wrong_cublas, xdist_recipe
from testbed.kernel import Kernel
from testbed.lab import ROOT, eventually
from testbed.standin import GiB, Gpu, MiB
from tests.doctor.test_doctor import doctor

IMPORT = """
import torch

def fill(device="cuda"):
    blocks = []
    try:
        while True:
            blocks.append(torch.empty(2**26, dtype=torch.uint8, device=device))
    except torch.cuda.OutOfMemoryError:
        return len(blocks) * 2**26
"""


@pytest.fixture
def lab(build):
    return build(2, runtime=True)


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_cap_holds_and_cuda_starts_only_with_the_program(lab, order):
    steps = [IMPORT + "torch.cuda.device_count()", "dev = acquire('8GiB', devices=[1])"]
    job = lab.process(PYTORCH_ALLOC_CONF="max_split_size_mb:512")
    for step in steps if order == "before" else reversed(steps):
        job(step)
    assert not job("gpusession._caps.driver.started()")
    assert job("torch.cuda.device_count(), str(dev.torch), fill(dev.device)") == (
        1,
        "cuda:0",
        7 * GiB,
    )
    assert lab.machine.peak(0) == 0
    assert lab.machine.peak(1) == 7 * GiB + 500 * MiB
    assert job("os.environ['PYTORCH_ALLOC_CONF']") == "max_split_size_mb:512"
    assert "gpusession" not in job.said


def test_without_growth_it_takes_the_budget_at_once(lab):
    job = lab.holder("'8GiB', growth=False, backend='torch'")
    assert 0.85 * 8 * GiB < lab.machine.used(0) <= 8 * GiB
    assert job(IMPORT + "fill()") == 7 * GiB


def test_a_split_gives_it_its_part(lab):
    assert (
        lab.holder("'8GiB', backend={'torch': 3, 'jax': 1}")(IMPORT + "fill()") == 7 * GiB * 3 // 4
    )


def test_is_available_binds_the_process(lab):
    check = IMPORT + "torch.cuda.is_available(); dev = acquire('8GiB'); fill()"
    with pytest.raises(ReselectionError, match=r"PyTorch \(even torch.cuda.is_available"):
        lab.process()(check)
    assert lab.process(CUDA_VISIBLE_DEVICES="1")(check) == 7 * GiB


def test_resizing_moves_the_cap_and_release_frees_the_cache(lab):
    job = lab.holder("'8GiB'")
    assert job(IMPORT + "fill(), acquire('12GiB') and fill()") == (7 * GiB, 11 * GiB)
    job("dev.resize('4GiB')")
    assert lab.machine.used(0) == 500 * MiB
    assert job("fill()") == 3 * GiB
    job("dev.release()")
    assert lab.machine.used(0) == 500 * MiB
    assert job("acquire('16GiB') and fill()") == 15 * GiB


def test_the_scripts_own_fraction_can_lower_the_cap_but_not_lift_it(lab):
    job = lab.holder("'8GiB'")
    assert job(IMPORT + "torch.cuda.set_per_process_memory_fraction(0.9); fill()") == 7 * GiB
    assert "more than the budget" in job.said
    assert (
        job("torch.cuda.empty_cache(); torch.cuda.set_per_process_memory_fraction(0.1); fill()")
        < 3 * GiB
    )
    lower = lab.holder("'8GiB'", PYTORCH_ALLOC_CONF="per_process_memory_fraction:0.1")
    assert lower(IMPORT + "fill()") < 3 * GiB


def test_a_pin_that_the_script_overwrites_is_put_back(lab):
    job = lab.holder("'8GiB', devices=[1]")
    assert job(IMPORT + "os.environ['CUDA_VISIBLE_DEVICES'] = '0'; fill()") == 7 * GiB
    assert "set back to '1'" in job.said
    assert lab.machine.peak(0) == 0


def test_an_allocator_without_a_cap_is_reported(lab):
    job = lab.holder("'8GiB'", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    job(IMPORT)
    assert "PyTorch is not held to the budget" in job.said


@pytest.mark.parametrize(("release", "is_void"), [("2.6.0+cu124", True), ("2.7.0", False)])
def test_up_to_release_2_6_even_a_zero_turns_the_allocator_off(lab, release, is_void):
    job = lab.process(PYTORCH_NO_CUDA_MEMORY_CACHING="0")
    job(IMPORT + f"torch.__version__ = {release!r}; acquire('8GiB')")
    assert ("PyTorch is not held to the budget" in job.said) == is_void


def test_the_cap_is_a_fraction_of_the_total_that_cuda_counts(build):
    lab = build(Gpu(8 * GiB, borrowed=37 * GiB), runtime=True)
    assert lab.holder("'4GiB'")(IMPORT + "fill()") == 3 * GiB


def test_release_before_it_starts_lifts_the_cap(lab):
    assert lab.holder("'4GiB'")(IMPORT + "dev.release(); fill()") > 20 * GiB


def test_a_child_that_knows_nothing_of_gpusession_is_pinned_and_capped(lab):
    job = lab.holder("'8GiB', devices=[1]")
    script = textwrap.dedent(IMPORT) + "print(fill(), 'gpusession' in __import__('sys').modules)"
    printed = job(f"import subprocess; subprocess.check_output([sys.executable, '-c', {script!r}])")
    assert printed.split() == [b"%d" % (7 * GiB), b"False"]
    assert lab.machine.peak(0) == 0


def test_where_nvml_cannot_attribute_a_shrink_still_keeps_what_is_held(build):
    lab = build(1, runtime=True, pids="hidden")
    job = lab.holder("'12GiB'")
    job(IMPORT + "x = torch.empty(8 * GiB, dtype=torch.uint8, device='cuda'); dev.resize('2GiB')")
    assert "already holds more" in job.said
    assert lab.status()["gpus"][0]["available"] < 16 * GiB
    job("del x; torch.cuda.empty_cache()")
    eventually(lambda: lab.status()["gpus"][0]["available"] > 21 * GiB)


def test_a_setter_imported_before_the_claim_is_caught(lab):
    job = lab.process()
    job(IMPORT + "from torch.cuda import set_per_process_memory_fraction as lift")
    job("dev = acquire('4GiB'); lift(0.9)")
    eventually(lambda: "more than the budget" in job.said)
    assert job("fill()") == 3 * GiB


def test_growing_to_several_whole_gpus_lifts_the_old_cap(lab):
    job = lab.holder("'4GiB', count=2")
    assert job(IMPORT + "fill()") == 3 * GiB
    assert job("dev.resize(None); fill()") > 22 * GiB


def test_an_unmodified_script_under_run(lab):
    script = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'" + IMPORT + "print(fill())"
    done = lab.command("run", "--mem", "8G", "--devices", "1", "--", sys.executable, "-c", script)
    assert int(done.stdout) == 7 * GiB
    assert lab.machine.peak(0) == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_leave_the_lease_alone(lab, method):
    job = lab.holder("'8GiB'")
    job(IMPORT + "fill()")
    loader = f"DataLoader(range(10), num_workers=2, multiprocessing_context={method!r})"
    job("from torch.utils.data import DataLoader")
    assert job(f"[int(sum({loader})) for _ in range(2)], fill()") == ([45, 45], 7 * GiB)
    assert [lease["pid"] for lease in lab.leases()] == [job.pid]
    assert "Warning" not in job.said


def torchrun(lab, *script, **settings):
    """Run a script under torchrun. The stand-in's preload keeps the rendezvous on loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    done = lab.command(
        "run",
        "--count",
        "2",
        "--mem",
        "8G",
        "--",
        *launcher,
        *script,
        GLOO_SOCKET_IFNAME="lo",
        **settings,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_rank_of_torchrun_fills_its_own_gpu(build):
    lab = build(3, runtime=True)
    lab.holder("devices=[0]")
    script = lab.folder / "rank.py"
    script.write_text(
        IMPORT + "import gpusession; dev = gpusession.acquire()\n"
        "seen, filled = torch.cuda.device_count(), fill(dev.device) >> 30\n"
        "print(f'{dev.device} of {seen} on {dev.index}: {filled}')"
    )
    printed = torchrun(lab, script)
    assert "cuda:0 of 2 on 1: 7" in printed
    assert "cuda:1 of 2 on 2: 7" in printed
    assert [lab.machine.peak(gpu) for gpu in range(3)] == [0, *[7 * GiB + 500 * MiB] * 2]


def test_the_distributed_example(lab):
    printed = torchrun(lab, ROOT / "examples/distributed.py", GPUSESSION_SIMULATE="2x24GiB")
    assert "rank 0: slope 3.00 on GPU 0" in printed
    assert "rank 1: slope 3.00 on GPU 1" in printed


@pytest.mark.parametrize("framework", ["torch", "jax", "cupy"])
def test_the_training_examples(lab, framework):
    done = lab.run(ROOT / f"examples/train_{framework}.py", GPUSESSION_SIMULATE="1x24GiB")
    assert done.stdout == "slope 3.00 on simulated GPU\n"


def test_a_rank_that_strays_onto_another_gpu_is_still_capped(lab):
    env = lab.holder("'8GiB', count=2")("dict(os.environ)")
    rank = lab.process(**env, LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    rank(IMPORT + "acquire(growth=False)")
    assert lab.machine.used(0) < GiB < 6 * GiB < lab.machine.used(1)
    assert rank("fill('cuda:0')") == 7 * GiB


def test_doctor_names_an_old_cublas_on_the_library_path_although_it_is_not_loaded(lab):
    library = wrong_cublas.build(lab.folder, "libcublas.so.13")
    found = doctor(lab, LD_LIBRARY_PATH=f"{library.parent}:{lab.env['LD_LIBRARY_PATH']}")[1]
    assert f"cuBLAS 10.1.243 from {library} is first" in found["error library_mismatch"]


@pytest.mark.parametrize(
    ("start", "told"),
    [("PYTHONPATH=/tmp exec {}", True), ("exec {} -u -I", True), ("exec {}", False)],
)
def test_a_script_that_drops_the_cap_is_told(lab, start, told):
    code = "import os, time, torch; torch.empty(8, device='cuda'); time.sleep(2); os.read(0, 1)"
    script, log = lab.folder / "go.sh", lab.folder / "run.err"
    script.write_text(f'{start.format(sys.executable)} -c "{code}"')
    argv = sys.executable, "-m", "gpusession", "run", "--mem", "8G", "--", "sh", script
    warning = "PyTorch is not held to the budget"
    with (
        open(log, "w") as stderr,
        subprocess.Popen(argv, env=lab.env, stdin=subprocess.PIPE, stderr=stderr) as run,
    ):
        if told:  # The job lasts until its input is closed, so that a late look still finds it.
            eventually(lambda: warning in log.read_text(), within=150)
    assert run.returncode == 0
    assert log.read_text().count(warning) == told


QUERIES = """
(
    torch.cuda.mem_get_info(),
    torch.accelerator.get_memory_info(),
    torch.cuda.get_device_properties(0).total_memory,
)
"""


def query_results(free, total):
    """Return what `QUERIES` gives for these amounts in GiB."""
    return (free * GiB, total * GiB), (free * GiB, total * GiB), total * GiB


def test_it_reports_the_lease_whatever_neighbours_do(lab):
    job = lab.process()
    job(IMPORT + "from torch.cuda import mem_get_info; dev = acquire('8GiB', devices=0)")
    lab.holder("'8GiB', devices=0", uses=6 * GiB)
    assert job(QUERIES) == query_results(7, 7)
    job("x = torch.empty(2 * GiB, dtype=torch.uint8, device='cuda'); dev.resize('10GiB')")
    assert job(QUERIES) == query_results(7, 9)
    child = f"import torch; print({''.join(QUERIES.split())})"
    said = job(f"import subprocess; subprocess.check_output([sys.executable, '-c', {child!r}])")
    assert said.decode().strip() == str(query_results(9, 9))
    job("torch.cuda.set_per_process_memory_fraction(0.25)")  # Of the card.
    free, total = job("mem_get_info()")
    assert 3.8 * GiB < free < 4 * GiB
    assert total == 9 * GiB
    assert 0 <= free - job("fill()") < 2**26


@pytest.mark.parametrize(("mem", "report"), [("None", ""), ("'8GiB'", "card")])
def test_a_whole_gpu_and_the_switch_leave_it_the_cards_figures(lab, mem, report):
    outside = lab.process(CUDA_VISIBLE_DEVICES="0")(IMPORT + QUERIES)
    assert lab.holder(f"{mem}, devices=1", GPUSESSION_REPORT=report)(IMPORT + QUERIES) == outside


@pytest.mark.parametrize("launcher", ["acquire", "run"])
def test_free_memory_counts_what_is_held_outside_the_pool(lab, launcher):
    if launcher == "run":
        job = lab.process(prefix=(sys.executable, "-m", "gpusession", "run", "--mem", "8G", "--"))
    else:
        job = lab.holder("'8GiB'")
    job(IMPORT + "x = torch.empty(GiB, dtype=torch.uint8, device='cuda')")
    job("cuda.context(); pointer = cuda.alloc(4 * GiB)")
    assert job("torch.cuda.mem_get_info()") == (3 * GiB - 500 * MiB, 7 * GiB)
    job("cuda.free(pointer)")
    assert job("torch.cuda.mem_get_info()") == (6 * GiB, 7 * GiB)
    job("cuda.alloc(9 * GiB)")
    assert job("torch.cuda.mem_get_info()") == (0, 7 * GiB)


@pytest.mark.parametrize("machine", [{"pids": "foreign"}, {"process_memory": False}])
def test_where_nvml_cannot_tell_free_memory_counts_the_pool_alone(build, machine):
    job = build(1, runtime=True, **machine).holder("'8GiB'")
    job(IMPORT + "x = torch.empty(GiB, dtype=torch.uint8, device='cuda')")
    assert job("torch.cuda.mem_get_info()") == (6 * GiB, 7 * GiB)


def test_transformers_can_prepare_its_load_in_a_small_lease(lab):
    """Only the warm-up of `from_pretrained` runs here. `tests/real_gpu` copies the weights too."""
    job = lab.holder("'2GiB'")
    job("""
        import torch, transformers
        config = transformers.GPT2Config(vocab_size=100, n_embd=64, n_layer=1, n_head=1)
        model = transformers.GPT2Model(config)
        places = {name: "cuda:0" for name, _ in model.named_parameters()}
    """)
    for mem, cap in (("2GiB", 1152 * MiB), ("1GiB", 192 * MiB)):
        job(f"dev.resize({mem!r})")
        job("transformers.modeling_utils.caching_allocator_warmup(model, places, None)")
        assert job("torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()") == cap


@pytest.mark.parametrize("growth", [True, False])
def test_a_notebook_empties_its_cache_before_it_is_parked_unless_it_preallocates(build, growth):
    lab = build(1, runtime=True, parking=0.0)
    with contextlib.closing(Kernel(lab)) as kernel:
        kernel.run(f"""
import gpusession, torch
dev = gpusession.acquire("2GiB", park_after="0.2s", growth={growth})
kept = torch.empty(100 * 2**20, dtype=torch.uint8, device="cuda")
torch.empty(800 * 2**20, dtype=torch.uint8, device="cuda").shape
""")
        before = lab.machine.used(0)
        assert before >= 1400 * MiB
        lab.colleague().kill()
        kernel.run("kept.shape")
        assert lab.machine.used(0) == (600 * MiB if growth else before)
    assert (lab.machine.parks, lab.machine.traps) == (1, 0)


def test_the_recipe_for_pytest_xdist_gives_each_worker_a_lease(lab):
    done = xdist_recipe.run(lab, "torch.empty(8, device='cuda')")
    assert "4 passed" in done.stdout, done.stdout
    assert [lab.machine.peak(gpu) > 0 for gpu in range(2)] == [True, True]


def test_that_recipe_divides_the_lease_of_run(lab):
    launcher = "-m", "gpusession", "run", "--mem", "8GiB", "--", sys.executable
    done = xdist_recipe.run(lab, "torch.empty(8, device='cuda')", launcher=launcher)
    assert "4 passed" in done.stdout, done.stdout


def test_that_recipe_works_without_workers(lab):
    done = xdist_recipe.run(lab, "torch.empty(8, device='cuda')", workers=0)
    assert "4 passed" in done.stdout, done.stdout


def test_with_that_recipe_gpu_tests_are_skipped_on_a_machine_without_a_gpu(build):
    done = xdist_recipe.run(build(1, runtime=True, init_error=9), "torch.empty(8, device='cuda')")
    assert "4 skipped" in done.stdout, done.stdout


SPIKY = """
import torch
def take(gibibytes):
    return torch.empty(int(gibibytes * 2**30), dtype=torch.uint8, device="cuda")
take({})
torch.cuda.empty_cache()
torch.cuda.reset_peak_memory_stats()
for size in (1, 1.5, 2, 2.5, 3):  # Each is too large for the blocks that are cached.
    take(size)
"""


def test_a_peak_has_the_spike_and_not_the_cache_and_a_grown_job_is_retried(lab):
    for spike in (4, 8):
        argv = "--mem", "auto", "--label", "job", sys.executable, "-c", SPIKY.format(spike)
        assert lab.command("run", *argv).returncode == 0
    lab.holder("'auto', label='job', growth=False, backend='torch'")(
        SPIKY.format(5) + "dev.release()"
    )
    jobs = lab.history()
    assert [(job["peak"] // GiB, job["attempts"]) for job in jobs] == [(4, 1), (8, 2), (5, 1)]


def test_later_sessions_and_a_split_are_not_sized_too_small(lab):
    job = lab.process()
    job(IMPORT)
    for _ in range(5):
        job("""
            with acquire("auto", backend={"torch": 1, "cupy": 1}):
                torch.empty(4 * GiB, dtype=torch.uint8, device="cuda")
        """)
    assert 9 * GiB < lab.history()[-1]["memory"] < 11 * GiB


def test_a_fraction_that_is_worked_out_from_the_reported_total_is_held_to_the_cap(lab):
    job = lab.holder("'8GiB'")
    job(IMPORT + "total = torch.cuda.get_device_properties(0).total_memory")
    assert job("torch.cuda.set_per_process_memory_fraction(8 * GiB / total); fill()") == 7 * GiB


def test_a_job_that_has_shared_a_tensor_is_not_parked(build):
    lab = build(1, runtime=True, parking=0.0)
    job = lab.process(prefix=(sys.executable, "-m", "gpusession", "run", "--"))
    job(IMPORT + "tensor = torch.empty(9, device='cuda')")
    assert [lab.command(verb, 1).returncode for verb in ("park", "resume")] == [0, 0]
    job("""
        import contextlib, torch.multiprocessing
        with contextlib.suppress(RuntimeError):  # The stand-in has no such call.
            torch.multiprocessing.reductions.reduce_tensor(tensor)
    """)
    assert "share GPU memory" in lab.command("park", 1).stderr


@pytest.mark.parametrize("seeded", [False, True])
def test_a_warm_start_is_capped_and_has_the_random_numbers_of_a_cold_one(lab, seeded):
    model = IMPORT
    if seeded:
        model += "torch.manual_seed(1)"
    (lab.folder / "model.py").write_text(model)
    job = lab.process()
    outcomes = job(f"""
        sys.path.append({str(lab.folder)!r})
        def task(_):
            before = set(sys.modules)
            from model import fill, torch
            weight = torch.rand(1, requires_grad=True)
            torch.optim.Adam([weight]).zero_grad()
            return fill(), sorted(set(sys.modules) - before), weight.item()
        list(gpusession.Executor("8GiB", preload=["torch", "model"]).map(task, range(3)))
    """)
    assert [outcome[:2] for outcome in outcomes] == [(7 * GiB, [])] * 3
    assert len({outcome[2] for outcome in outcomes}) == (1 if seeded else 3)
    assert job.said == ""


def test_a_warm_start_has_the_engines_of_cudnn_loaded(lab):
    job = lab.process()
    maps = job("""
        from pathlib import Path
        pool = gpusession.Executor("8GiB", preload="torch")
        pool.submit(Path("/proc/self/maps").read_text).result()
    """)
    assert "libcudnn_engines_precompiled.so.9" in maps
    assert job.said == ""


def test_its_settings_can_be_carried_to_a_task(lab):
    start = IMPORT + "from gpusession._executor.setup import libraries as preferences\n"
    script, task = lab.process(), lab.holder("'4GiB'")
    settings = script(f"""{start}
torch.set_default_dtype(torch.float64), torch.set_float32_matmul_precision("medium")
torch.use_deterministic_algorithms(True, warn_only=True)
torch.backends.cudnn.benchmark = True
preferences.of_caller()
""")
    assert task(start + "preferences.of_caller()") != settings
    assert task(f"preferences.adopt({settings}); preferences.of_caller()") == settings
    assert not script("gpusession._caps.driver.started()")
