"""A claim that is granted at once loads only what it needs, since every job pays for that."""

import sys

import pytest

#: Parts of gpusession. A package stands for all of its modules.
NOT_BEFORE_THE_GRANT = [
    # Jobs, their store, parking and the command line.
    *("_cli", "_commands", "_executor", "_history", "_jobs", "_launch", "_parking", "_queue"),
    *("_store", "_claim.session_log", "_claim.auto_size", "_core.backlog", "_core.sizing"),
    # Reports and diagnosis.
    *("_doctor", "_explain", "_figures", "_status", "_claim.error_note", "integrations"),
    # Waiting.
    *("_claim.feasibility", "_claim.line", "_core.reasons", "_ledger.wakeup"),
    # What this machine and this request do not have.
    *("_gpu.mps", "_gpu.relay", "_schedulers.containers", "_schedulers.mps_limit"),
    *("_schedulers.slurm", "_schedulers.spark", "_core.models"),
]
#: Slow parts of the standard library.
SLOW_TO_IMPORT = {
    *("argparse", "asyncio", "concurrent", "dataclasses", "html", "http", "inspect", "logging"),
    *("multiprocessing", "pickle", "pkgutil", "socket", "sqlite3", "ssl", "subprocess", "tomllib"),
}


def modules_after(lab, code):
    done = lab.run("-c", f"{code}\nimport sys; print(*sys.modules)")
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def is_within(module, part):
    return f"{module}.".startswith(f"gpusession.{part}.")


@pytest.mark.parametrize("arguments", ["", "0.1", "'1GiB', count=2"])
def test_an_uncontended_claim_loads_no_other_part_of_gpusession(build, arguments):
    loaded = modules_after(build(2), f"import gpusession; gpusession.acquire({arguments})")
    assert "gpusession._claim.waiting" in loaded
    assert {m for m in loaded for part in NOT_BEFORE_THE_GRANT if is_within(m, part)} == set()


def test_an_uncontended_claim_loads_no_slow_package_beyond_pynvml(build):
    lab = build(2)
    loaded = modules_after(lab, "import gpusession; gpusession.acquire(0.1)")
    added = {module.partition(".")[0] for module in loaded - modules_after(lab, "import pynvml")}
    assert added - sys.stdlib_module_names == {"gpusession"}
    assert added & SLOW_TO_IMPORT == set()
