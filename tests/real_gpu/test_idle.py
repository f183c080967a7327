"""NVML tells a busy lease from an idle one."""

import sys

from testbed.lab import eventually

from .card import FRAMEWORKS

START = FRAMEWORKS["cupy"] + "product()\n"
WORK = START + "while True: product(); time.sleep({})"
BURSTS = """
while True:
    end = time.monotonic() + 0.2
    while time.monotonic() < end:
        product()
    time.sleep(2)
"""


def test_idle_and_busy_leases_of_a_process_and_of_a_child_of_run(lab):
    lab.env["GPUSESSION_IDLE"] = "5s"
    run = sys.executable, "-m", "gpusession", "run", "--mem", "2G", "--label"
    lab.holder("'2GiB', label='busy'").start(WORK.format(0))
    lab.holder("'2GiB', label='now and then'").start(START + BURSTS)
    lab.process(prefix=(*run, "busy child", "--")).start(WORK.format(0.01))
    resting = [lab.holder("'2GiB', label='idle'"), lab.process(prefix=(*run, "idle child", "--"))]
    for job in [job.start(START) for job in resting]:
        job.result()

    def idle():
        return {lease["label"] for lease in lab.leases() if lease["idle_seconds"]}

    eventually(lambda: {"idle", "idle child"} <= idle())
    print(lab.command("status").stdout)
    assert idle() == {"idle", "idle child"}
    eventually(lambda: all("has been idle" in job.said for job in resting))
    for job in resting:
        job("end = time.monotonic() + 0.5\nwhile time.monotonic() < end: product()")
    eventually(lambda: not idle(), within=5)
