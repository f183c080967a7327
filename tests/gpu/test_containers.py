"""Where NVML cannot say whose memory is whose, cards still fill up and outsiders still count."""

import pytest

from gpusession import AcquireTimeoutError
from gpusession._ledger.location import private_to
from testbed.lab import CONTAINER, needs_namespaces
from testbed.standin import GiB, MiB

BLIND = [
    pytest.param({"pids": "hidden"}, CONTAINER, marks=needs_namespaces, id="container-hidden"),
    pytest.param({"pids": "foreign"}, CONTAINER, marks=needs_namespaces, id="container-foreign"),
    pytest.param({"pids": "hidden"}, (), id="sandbox-hidden"),
    pytest.param({"pids": "foreign"}, (), id="sandbox-foreign"),
    pytest.param({"process_list": False}, (), id="no-list"),
    pytest.param({"process_memory": False}, (), id="no-sizes"),
]
SPEND = "cuda.context(); cuda.alloc(dev.memory - 500 * MiB)"


@pytest.mark.parametrize(("options", "prefix"), BLIND)
@pytest.mark.slow
def test_cards_fill_up_and_outsiders_count(build, options, prefix):
    lab = build(1, linger=0.2, **options)
    lab.outsider(0, 5 * GiB)
    with pytest.raises(AcquireTimeoutError, match="processes without a lease"):
        lab.process(prefix=prefix)("acquire(timeout=0)")
    # One budget stays unspent, so the outsider could hide behind it if it were not remembered.
    jobs = [lab.holder("'6GiB', timeout=0", prefix=prefix) for _ in range(3)]
    for job in jobs[1:]:
        job(SPEND)
    assert jobs[1]("dev.usage().current, 'cannot attribute' in dev.usage().note") == (None, True)
    for _ in range(2):  # A dead holder's memory must not be remembered as an outsider's.
        waiter = lab.waiter("'6GiB'", prefix=prefix)
        jobs.pop().kill()
        assert waiter.result() == 0
        waiter(SPEND)
        jobs.append(waiter)
    jobs[0](SPEND)
    assert lab.machine.refusals == 0


@pytest.mark.parametrize(("options", "prefix"), BLIND)
def test_use_above_the_budgets_counts_and_a_process_never_waits_for_itself(build, options, prefix):
    lab = build(1, **options)
    job = lab.holder("'4GiB'", uses=3 * GiB, prefix=prefix)
    late = lab.outsider(0, 12 * GiB)
    with pytest.raises(AcquireTimeoutError):
        lab.process(prefix=prefix)("acquire('10GiB', timeout=0)")
    late.kill()
    assert job("cuda.free(pointer); dev.release(); acquire(timeout=0).memory") > 22 * GiB


@needs_namespaces
def test_the_host_and_a_container_share_a_card(build):
    lab = build(1)
    for prefix in (CONTAINER, (), CONTAINER, ()):
        lab.holder("0.25, timeout=0", prefix=prefix)(SPEND)
    assert lab.machine.used(0) == 24 * GiB - 256 * MiB
    assert [lease["used"] is None for lease in lab.leases()] == [True, False, True, False]


ROOT = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
OVERLAY = "22 1 0:50 / / rw - overlay overlay rw\n"


@pytest.mark.parametrize(
    ("mounts", "in_container", "owner"),
    [
        (ROOT, False, None),
        (ROOT + "30 22 0:31 / /tmp rw shared:9 - tmpfs tmpfs rw", False, None),
        (
            ROOT + "30 22 8:1 /tmp/systemd-private-ab-hub.service-x/tmp /tmp rw - ext4 a rw",
            False,
            "PrivateTmp",
        ),
        (ROOT + "30 22 8:1 /var/scratch/4711/.4711/_tmp /tmp rw - ext4 a rw", False, "Slurm"),
        (OVERLAY, True, "container"),
        (OVERLAY + "30 22 8:1 /tmp /tmp rw - ext4 a rw", True, None),
        (OVERLAY + "30 22 0:31 /gpusession /tmp/gpusession rw - tmpfs tmpfs rw", True, None),
    ],
)
def test_a_private_default_folder_is_recognised(mounts, in_container, owner):
    found = private_to("/tmp/gpusession", mounts, in_container=in_container)
    assert owner in found if owner else found is None


@needs_namespaces
def test_a_private_tmp_gets_a_warning_and_tmpdir_is_ignored(build):
    lab = build(1)
    private = lab.folder / "systemd-private-0-lab.service-x"
    private.mkdir()
    job = lab.process(prefix=("unshare", "--mount"), GPUSESSION_DIR="", TMPDIR=str(lab.folder))
    mounts = f"mount -t tmpfs none /run && mount --bind {private} /tmp"
    job("gpusession._gpu.nvml.Nvml().cards()")  # The checkout may be in the /tmp that is hidden.
    job(f"assert os.system({mounts!r}) == 0; dev = acquire(0.5)")
    assert "PrivateTmp" in job.said
    assert (private / "gpusession").stat().st_mode & 0o7777 == 0o777


@pytest.mark.parametrize("change", ["dev.resize('2GiB')", "dev.release()"])
def test_memory_that_no_framework_reports_is_not_given_away(build, change):
    lab = build(1, pids="hidden")
    job = lab.holder("'12GiB'", uses=10 * GiB)
    lab.holder("'11GiB'")
    job(change)
    with pytest.raises(AcquireTimeoutError):
        lab.process()("acquire('10GiB', timeout=0)")
    assert job("acquire('12GiB', timeout=0).memory") == 12 * GiB
    job(f"cuda.free(pointer); dev = current(); {change}")
    assert lab.holder("'10GiB', timeout=30")("dev.index") == 0
