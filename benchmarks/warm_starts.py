"""32 short tasks, 8 at once, on one real GPU. Each time runs from making the pool to its end.

python benchmarks/warm_starts.py [--all-pools] [FRAMEWORK ...]

It compares warm starts with kept workers, for PyTorch and JAX. Cold starts take minutes more.
"""

import argparse
import statistics
from pathlib import Path

from testbed.timing import RELEASES, installed_versions, lab_on_first_gpu, report

IMPORT = f"""
sys.path.append({str(Path(__file__).resolve().parent)!r})
import concurrent.futures, multiprocessing, short_tasks
"""
WARM = "Executor with preload"
POOLS = {
    "ProcessPoolExecutor, which keeps its workers": (
        "concurrent.futures.ProcessPoolExecutor(8, multiprocessing.get_context('fork'))"
    ),
    WARM: "gpusession.Executor(0.1, max_workers=8, preload=[framework])",
}
OTHER_POOLS = {
    "loky, which keeps its workers": "loky.get_reusable_executor(8)",
    "Executor": "gpusession.Executor(0.1, max_workers=8)",
}
SWEEP = """
framework, start = {!r}, time.time()
with {} as pool:
    spans = list(pool.map(short_tasks.run, [framework] * 32))
start, time.time(), spans
"""


def compare(lab, framework, pools, release):
    """*release* is the folder of the last release, whose warm starts are measured too."""
    kept, ways = None, [(name, pool, {}) for name, pool in pools.items()]
    if release:
        settings = {"PYTHONPATH": f"{release}:{lab.env['PYTHONPATH']}"}
        ways.append((f"{WARM}, release {RELEASES[1]}", POOLS[WARM], settings))
    for name, pool, settings in ways:
        # Without a cap, the first of JAX's workers would take most of the GPU.
        job = lab.process(XLA_PYTHON_CLIENT_PREALLOCATE="false", **settings)
        if pool.startswith("loky"):
            job("import loky")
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=["torch", "jax"], help="also: cupy")
    parser.add_argument("--all-pools", action="store_true", help="add loky and cold starts")
    options = parser.parse_args()
    pools = POOLS | OTHER_POOLS if options.all_pools else POOLS
    with installed_versions() as sites, lab_on_first_gpu() as lab:
        for framework in options.frameworks:
            (first := lab.process())(IMPORT + f"short_tasks.run({framework!r})")  # It fills caches.
            first.kill()
            compare(lab, framework, pools, sites.get(RELEASES[1]))
