"""Further calls, inner blocks and other threads, while a session is live."""

import signal

import pytest

from gpusession import IncompatibleError, InvalidRequestError, NoGpuError
from testbed.lab import eventually
from testbed.standin import GiB
from tests.caps.test_builds import AMPERE, with_torch

HELPERS = """
import contextlib
def returned(mem):
    return acquire(mem)
def stored(mem):
    session = acquire(mem)
    return session
def leased():
    return status().gpus[0].leases[0].memory // GiB
"""
BLOCKS = [
    "with acquire({}):",
    "with acquire({}) as inner:",
    "with returned({}):",
    "with stored({}):",
    "inner = acquire({})\nwith inner:",
    "stack = contextlib.ExitStack(); stack.enter_context(acquire({}))\nwith stack:",
]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("outer", ["dev = acquire('20GiB')", "acquire('20GiB').__enter__()"])
def test_an_inner_block_never_shrinks_the_lease_even_for_a_moment(build, outer, block):
    lab = build(1)
    job = lab.process()
    job(HELPERS + outer)
    colleague = lab.waiter("'8GiB'")
    code = block.format("'2GiB'") + " time.sleep(0.05); inside = leased()\ninside, leased()"
    assert job(code) == (20, 20)
    assert not colleague.done()


@pytest.mark.parametrize("block", BLOCKS)
def test_an_inner_block_gives_back_what_it_added(build, block):
    job = build(1).holder("'4GiB', label='outer'")
    now = "(leased(), status().gpus[0].leases[0].label)"
    code = block.format("'12GiB', label='inner'" if "acquire" in block else "'12GiB'")
    inside, after = job(f"{HELPERS}{code} inside = {now}\ninside, {now}")
    assert (inside[0], after) == (12, (4, "outer"))
    assert job("int(os.environ['CUPY_GPU_MEMORY_LIMIT'])") == 3 * GiB


def test_a_plain_call_and_a_resize_do_shrink_it(build):
    job = build(1).holder("'20GiB'")
    job(HELPERS)
    assert job("dev = acquire('12GiB'); leased()") == 12
    assert job("dev = returned('11GiB'); leased()") == 11
    assert job("stored('10GiB'); leased()") == 10
    assert job("leased.dev = acquire('9GiB'); leased()") == 9
    assert job("def size(): d = acquire('7GiB'); return d.memory\nsize()") == 7 * GiB
    assert job("with acquire('20GiB'): dev = acquire()\nleased()") == 7
    assert job("with acquire('16GiB'): dev.resize('8GiB')\nleased()") == 8
    assert job("acquire('12GiB')\nwith dev: pass\nleased()") == 12
    job("sessions = [acquire('4GiB')]")  # Only time can tell that no block takes this one up.
    eventually(lambda: job("leased()") == 4)


def test_shares_sizes_and_whole_gpus_are_compared(build):
    job = build(1).holder("0.5")
    job(HELPERS)
    for mem, inside in (("'8GiB'", 11), ("'16GiB'", 16), ("0.25", 11), ("1.0", 23)):
        assert job(f"with acquire({mem}): inside = leased()\ninside, leased()") == (inside, 11)
    assert job("dev.resize(None)\nwith acquire(0.25): inside = leased()\ninside") == 23


def test_blocks_that_end_out_of_order_keep_what_the_other_needs(build):
    assert build(1).process()(f"""{HELPERS}
def task(mem):
    with acquire(mem):
        yield
small, large, tiny = task("4GiB"), task("12GiB"), task("2GiB")
next(small), next(large), next(tiny)
sizes = []
for each in (small, large):
    each.close()
    sizes.append(leased())
tiny.close()
sizes, current()
""") == ([12, 2], None)


@pytest.mark.parametrize(
    ("main", "call"),
    [("None", "acquire(0.6)"), ("None", "acquire()"), ("acquire(0.6)", "acquire(0.6)")],
)
def test_rival_threads_are_told_of_executor_once(build, main, call):
    job = build(4).process()
    job(f"""
        from concurrent.futures import ThreadPoolExecutor
        {main}
        together = threading.Barrier(4)
        def trial(_):
            with {call}:
                together.wait()
        list(ThreadPoolExecutor(4).map(trial, range(8)))
    """)
    assert job.said.count("gpusession.Executor") == 1


def test_a_helper_thread_may_use_the_session(build):
    job = build(1).holder("0.5")
    job("helper = threading.Thread(target=lambda: acquire().__enter__().__exit__(*[None] * 3))")
    assert job("helper.start(); helper.join(); current() is dev")
    assert job.said == ""


def test_a_second_call_can_rename_and_can_wait_without_limit(build):
    lab = build(1)
    job, neighbour = lab.holder("'8GiB', label='first'"), lab.holder("'12GiB'")
    job("acquire(label='second'); acquire()")
    assert lab.leases()[0]["label"] == "second"
    job.wait_in_line("acquire('16GiB', timeout=float('inf')).memory")
    neighbour.kill()
    assert job.result() == 16 * GiB


def test_a_second_call_checks_its_backend(build):
    job = with_torch(build(AMPERE), "10.2", "sm_75").holder("0.5")
    with pytest.raises(IncompatibleError, match="CUDA 10"):
        job("acquire(backend='torch')")


def test_a_cpu_session_serves_only_calls_that_can_do_without_a_gpu(build):
    job = build(1).holder("'8GiB', fallback='cpu'", CUDA_VISIBLE_DEVICES="")
    for arguments in ("'8GiB', count=2", "0.5", "count=2", "devices=0", "mps=True"):
        with pytest.raises(NoGpuError, match="fallback='cpu'"):
            job(f"acquire({arguments})")
    assert job("acquire() is dev is acquire('8GiB', count=2, fallback='cpu')")


GROWER = """
from concurrent.futures import ThreadPoolExecutor
dev = acquire("8GiB").__enter__()
growth = ThreadPoolExecutor().submit(dev.resize, "20GiB", timeout=None)
while not status().queue:
    time.sleep(0.01)
"""


@pytest.mark.parametrize("ending", ["dev.release()", "dev.__exit__(None, None, None)"])
def test_a_release_does_not_wait_for_another_threads_resize(build, ending):
    lab = build(1)
    neighbour, job = lab.holder("'8GiB'"), lab.process()
    job(GROWER + "with dev, acquire(): pass")
    assert job(f"{ending}; current()") is None
    assert [lease["pid"] for lease in lab.leases()] == [neighbour.pid]
    with pytest.raises(InvalidRequestError, match="released while"):
        job("growth.result()")
    assert lab.status()["queue"] == []


def test_a_signal_handler_can_release_during_a_resize(build):
    lab = build(1)
    lab.holder("'8GiB'")
    job = lab.holder("'8GiB'")
    job("import signal; signal.signal(signal.SIGUSR1, lambda *_: dev.release()); None")
    job.wait_in_line("dev.resize('20GiB', timeout=None)").signal(signal.SIGUSR1)
    with pytest.raises(InvalidRequestError, match="released while"):
        job.result()
    assert (len(lab.leases()), lab.status()["queue"]) == (1, [])


def test_a_helpers_plain_call_does_not_shrink_its_callers_block(build):
    assert build(1).process()(f"""{HELPERS}
def helper():
    acquire("2GiB")
with acquire("20GiB"):
    sizes = [(helper(), leased())[1]]
    acquire("8GiB")
    sizes.append(leased())
sizes
""") == [20, 8]
