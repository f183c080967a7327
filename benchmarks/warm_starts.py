"""32 short tasks, 8 at once, on one real GPU. Each time runs from making the pool to its end.

python benchmarks/warm_starts.py [FRAMEWORK ...]
"""

import statistics
import sys
from pathlib import Path

from testbed.timing import lab_on_first_gpu, report

IMPORT = f"""
sys.path.append({str(Path(__file__).resolve().parent)!r})
import concurrent.futures, loky, multiprocessing, short_tasks
"""
POOLS = {
    "ProcessPoolExecutor, which keeps its workers": (
        "concurrent.futures.ProcessPoolExecutor(8, multiprocessing.get_context('fork'))"
    ),
    "Executor with preload": "gpusession.Executor(0.1, max_workers=8, preload=[framework])",
    "loky, which keeps its workers": "loky.get_reusable_executor(8)",
    "Executor": "gpusession.Executor(0.1, max_workers=8)",
}
SWEEP = """
framework, start = {!r}, time.time()
with {} as pool:
    spans = list(pool.map(short_tasks.run, [framework] * 32))
start, time.time(), spans
"""


def compare(lab, framework):
    kept = None
    for name, pool in POOLS.items():
        # Without a cap, the first of JAX's workers would take most of the GPU.
        job = lab.process(XLA_PYTHON_CLIENT_PREALLOCATE="false")
        start, end, spans = job(IMPORT + SWEEP.format(framework, pool))
        assert "preload is not used" not in job.said, job.said
        job.kill()
        kept = kept or end - start
        task = statistics.median(ended - began for began, ended in spans)
        report(
            f"{framework}: {name}",
            f"{end - start:.1f} s, {(end - start) / kept:.2f}x; the first task began after "
            f"{min(spans)[0] - start:.1f} s, and the median task took {task:.2f} s",
        )


if __name__ == "__main__":
    with lab_on_first_gpu() as lab:
        for framework in sys.argv[1:] or ("torch", "jax", "cupy"):
            (first := lab.process())(IMPORT + f"short_tasks.run({framework!r})")  # It fills caches.
            first.kill()
            compare(lab, framework)
