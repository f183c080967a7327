"""Without MPS nothing stops a raw allocation, but it is noticed."""

import signal
import sys

from testbed.lab import eventually
from testbed.standin import GiB, MiB

GREEDY = "from testbed.standin.cuda import *; import time; context(); alloc(2**32); time.sleep({})"


def test_the_whole_process_tree_counts_and_its_owner_is_warned_once(build):
    lab = build(1)
    job, neighbour = lab.holder("'4GiB'"), lab.holder("'4GiB'", uses=3 * GiB)
    job(
        "from subprocess import Popen\n"
        f"child = Popen([sys.executable, '-c', {GREEDY.format(600)!r}])"
    )
    eventually(lambda: "over its budget of 4096 MiB" in job.said)
    assert [lease["over"] for lease in lab.leases()] == [True, False]
    assert "4.5 GiB of 4.0 GiB OVER" in lab.command("status").stdout
    job("time.sleep(1.5); child.kill(); child.wait()")
    assert (job.said.count("over its budget"), neighbour.said) == (1, "")
    assert job("u = dev.usage(); u.current, u.peak, u.budget") == (0, 4 * GiB + 500 * MiB, 4 * GiB)


def test_a_worker_with_a_lease_of_its_own_is_not_an_overrun(build):
    job = build(1).holder("'2GiB'")
    job("""
        def work():
            cuda.context(); cuda.alloc(8 * GiB); time.sleep(2.5)
        gpusession.Executor("10GiB").submit(work).result()
    """)
    assert (job("dev.usage().peak"), job.said) == (0, "")


def test_run_warns_and_strict_ends_its_own_command_only(build):
    lab = build(1)
    neighbour = lab.holder("'2GiB'", uses=4 * GiB)
    lenient = lab.command("run", "--mem", "4G", sys.executable, "-c", GREEDY.format(2.5))
    assert (lenient.returncode, lenient.stderr.count("over its budget")) == (0, 1)
    script = f"{sys.executable} -c '{GREEDY.format(600)}'; true"
    strict = lab.command("run", "--strict", "--mem", "4G", "sh", "-c", script)
    assert strict.returncode == -signal.SIGTERM
    assert "It is ended, as --strict asks" in strict.stderr
    assert list(lab.machine.processes(0)) == [neighbour.pid]


def test_strict_is_refused_where_it_could_not_work(build):
    done = build(1, process_memory=False, process_list=False).command("run", "--strict", "true")
    assert (done.returncode, "cannot attribute" in done.stderr) == (125, True)
