"""Paused jobs lose nothing."""

import time

from testbed.lab import eventually

from .test_parking import TRAIN, check_all_run, steps, weights

#: The launchers notice quiet sooner than usual, so that a hundred pauses take a minute.
HURRY = """
import sys
if "_queue.runner" in " ".join(sys.orig_argv):
    from gpusession._parking import neighbours
    neighbours._QUIET = neighbours._HINT = 0.1
    neighbours._WINDOW = 0.3
"""


def test_busy_frameworks_are_paused_a_hundred_times_and_end_equal_to_the_bit(lab):
    (lab.folder / "sitecustomize.py").write_text(HURRY)
    hurried = {"PYTHONPATH": f"{lab.folder}:{lab.env['PYTHONPATH']}"}
    paths = [lab.folder / name for name in ("torch", "jax", "cupy")]
    options = "--priority", "low", "--mem", "4G"
    ids = [lab.submit(*options, *TRAIN, p.name, p, **hurried)[0] for p in paths]
    check_all_run(paths)
    urgent = lab.colleague("'2GiB'", uses=2**20)
    urgent("""
        def work():
            cuda.context()
            while True:
                if is_working:
                    cuda.work(pointer)
                else:
                    time.sleep(0.01)
        is_working = False
        threading.Thread(target=work, daemon=True).start()
    """)

    def paused():
        return sum(lease["paused"] for lease in lab.leases())

    start = time.monotonic()
    for pause in range(100):
        urgent("is_working = True")
        eventually(lambda: paused() == 3)
        if pause == 50:
            time.sleep(1)
            before_long_pause = list(map(steps, paths))
            time.sleep(61)
            after_long_pause = list(map(steps, paths))
        urgent("is_working = False")
        eventually(lambda: not paused())
    check_all_run(paths)
    print(f"The pauses took {time.monotonic() - start:.0f} s. Steps:", *map(steps, paths))
    (lab.folder / "stop").touch()
    assert lab.command("wait").returncode == 0
    again = [lab.submit("--mem", "4G", *TRAIN, p.name, p, steps(p))[0] for p in paths]
    assert lab.command("wait", timeout=300).returncode == 0  # They repeat every step.
    assert [weights(lab, id) for id in ids] == [weights(lab, id) for id in again]
    assert after_long_pause == before_long_pause
