"""gpusession beside the other pickers, each used as its README advises. It needs one idle GPU."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from testbed.lab import eventually
from testbed.timing import cold, lab_with, report

GiB = 2**30
RESLOCK = """
from reslock import ResourcePool, detect_gpu_vram_mb
pool = ResourcePool()
pool.set_resources(detect_gpu_vram_mb())
"""
#: Each picks a GPU for a job that needs `need` bytes, context included.
PICKERS = {
    "gpusession": "import gpusession; lease = gpusession.acquire(need)",
    "nvitop": """
import os
from nvitop import select_devices
os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
    select_devices(format="uuid", min_count=1, max_count=1, min_free_memory=need)
)
""",
    "safe-gpu": "from safe_gpu import safe_gpu; safe_gpu.claim_gpus()",
    "reslock": RESLOCK
    + """
import os
claim = pool.acquire(vram_mb_each=need >> 20, num_gpus=1)
os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(claim.__enter__().gpu_uuids)
""",
    "autocvd": "from autocvd import autocvd; autocvd(progress=False, interval=1)",
}
#: How those that can wait give the GPU up. autocvd waits for a card with no process on it.
RELEASES = {"gpusession": "lease.release()", "reslock": "claim.__exit__(None, None, None)"}
JOB = """
import torch
data = torch.zeros(need - 2**30 - 2**27, dtype=torch.uint8, device="cuda")
a = torch.ones(512, 512, device="cuda")
assert float((a @ a)[0, 0]) == 512
time.sleep(3)
print("finished")
"""


def cold_picks(lab):
    # Its default placeholder imports PyTorch, which the job would do anyway. That is not counted.
    pickers = PICKERS | {"safe-gpu": PICKERS["safe-gpu"].replace("()", "(placeholder_fn=str)")}
    programs = {name: f"need = {2 * GiB}\n{code}" for name, code in pickers.items()}
    for name, median in cold(lab, programs, rounds=7).items():
        report(f"cold import and pick: {name}", f"{median:.0f} ms")


def hand_over(lab, name, need, rounds=10):
    claim, times = f"need = {need}\n{PICKERS[name]}\ntime.monotonic()", []
    holder, waiter = lab.process(), lab.process()
    waiter(f"{claim}\n{RELEASES[name]}")
    holder(claim)
    for _ in range(rounds):
        waiter.start(claim)
        time.sleep(random.uniform(0.3, 0.55))
        start = holder(f"start = time.monotonic(); {RELEASES[name]}; start")
        times.append(waiter.result() - start)
        holder, waiter = waiter, holder
    holder(RELEASES[name])
    report(f"release to next grant: {name}", f"{statistics.median(times) * 1000:.1f} ms")


def crowd(lab, name, need):
    eventually(lambda: lab.status()["gpus"][0]["used"] < GiB // 4)
    program, start = f"import time; need = {need}\n{PICKERS[name]}\n{JOB}", time.monotonic()
    with ThreadPoolExecutor(8) as threads:
        outputs = [done.stdout for done in threads.map(lambda _: lab.run("-c", program), range(8))]
    finished = sum("finished" in output for output in outputs)
    report(
        f"of 8 jobs that need 27%: {name}",
        f"{finished} finish, in {time.monotonic() - start:.0f} s",
    )


if __name__ == "__main__":
    with lab_with(None) as lab:
        lab.env["RESLOCK_DIR"] = str(lab.folder / "reslock")
        gpus = lab.status()["gpus"]
        assert len(gpus) == 1, "the peers do not all honour CUDA_VISIBLE_DEVICES: use one GPU"
        offer = gpus[0]["available"]
        report("GPU", gpus[0]["name"])
        cold_picks(lab)
        for name in RELEASES:
            hand_over(lab, name, int(0.6 * offer))
        for name in PICKERS:
            crowd(lab, name, int(0.27 * offer) + GiB + GiB // 8)
