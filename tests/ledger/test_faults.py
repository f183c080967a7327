"""Whatever happens to the ledger, the result is a correct grant or a clear error."""

import json
import os
import shutil
import signal

import psutil
import pytest

from gpusession import AcquireTimeoutError, LedgerError
from testbed.lab import eventually, needs_namespaces, needs_root
from testbed.standin import GiB

AT_EACH_CALL = """
def at_call(number, action, work):
    '''Run `work` in a child that does `action` at its numberth call into the operating system.'''
    pid = os.fork()
    if pid == 0:
        calls = iter(range(10**9))
        def count(frame, event, function):
            system = event == "c_call" and function.__module__ in ("posix", "fcntl", "io", "_io")
            system |= event == "c_call" and function.__name__ == "extend"  # It opens a Descriptor.
            if system and next(calls) == number:
                action()
        sys.setprofile(count)
        work()
        sys.setprofile(None)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def work():
    with acquire(0.25) as dev:
        dev.resize(0.5)
        try:
            acquire(0.9, timeout=0.001)
        except gpusession.AcquireTimeoutError:
            pass
status()
"""
INSIDE_THE_LOCK = """
import signal
from gpusession._gpu.machine import Machine
Machine().ledger.locked(lambda folder: os.kill(os.getpid(), signal.SIGSTOP), deadline=None)
"""


def record_of(lab):
    [path] = lab.ledger.glob("*.json")
    return path


@pytest.mark.slow
def test_a_holder_killed_at_any_system_call_leaves_nothing(build):
    lab = build(1)
    lab.holder("0.5")
    files, job, kills = lab.files(), lab.process(), 0
    job(AT_EACH_CALL)
    # One call for each kill, so that the puppet's patience does not limit how many there are.
    while job(f"at_call({kills}, lambda: os.kill(os.getpid(), 9), work)") != 0:
        kills += 1
        job("""
            with acquire(0.5, timeout=0):
                assert len(status().gpus[0].leases) == 2 and not status().queue
        """)
    assert kills > 100
    assert lab.files() == files


@pytest.mark.slow
def test_an_interrupt_at_any_system_call_of_a_claim_leaves_nothing(build):
    lab = build(1)
    lab.holder("0.5")
    interrupts = lab.process()(
        AT_EACH_CALL
        + """
def interrupt():
    raise KeyboardInterrupt

def claim():
    before = dict(os.environ)
    try:
        acquire(0.5, timeout=0)
    except KeyboardInterrupt:
        clean = dict(os.environ) == before and current() is None
        os._exit(1 if clean and acquire(0.5, timeout=0) else 2)

outcomes = []
while not outcomes or outcomes[-1]:
    outcomes.append(at_call(len(outcomes), interrupt, claim))
    assert outcomes[-1] in (0, 1), outcomes
len(outcomes)
"""
    )
    assert interrupts > 30


@pytest.mark.slow
def test_a_process_stopped_inside_the_lock_is_named(build):
    lab = build(1)
    holder, stuck = lab.holder("0.5"), lab.process()
    stuck.start(INSIDE_THE_LOCK)
    eventually(lambda: psutil.Process(stuck.pid).status() == psutil.STATUS_STOPPED)
    with pytest.raises(AcquireTimeoutError, match=f"locked by pid {stuck.pid} of "):
        lab.process()("acquire(0.25, timeout=0.2)")
    waiter = lab.waiter()
    assert f"pid {stuck.pid}" in waiter.said
    assert f"pid {stuck.pid} of " in lab.status()["locked_by"]
    assert f"since pid {stuck.pid} of " in lab.command("status").stdout
    assert len(lab.leases()) == 1  # Neither a report nor a release needs the lock.
    holder("dev.release()")
    stuck.kill()
    assert waiter.result() == 0
    assert lab.status()["locked_by"] is None


def test_ctrl_z_inside_the_lock_takes_effect_just_outside_it(build):
    lab = build(1)
    assert lab.process()("""
        import signal
        from gpusession._gpu.machine import Machine
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)  # The kernel does not stop a group that has no parent outside it.
            Machine().ledger.locked(lambda _: os.kill(os.getpid(), signal.SIGTSTP), None)
            os._exit(7)
        stopped_by = os.WSTOPSIG(os.waitpid(pid, os.WUNTRACED)[1])
        granted = acquire(timeout=0).index
        os.kill(pid, signal.SIGCONT)
        stopped_by, granted, os.WEXITSTATUS(os.waitpid(pid, 0)[1])
    """) == (signal.SIGTSTP, 0, 7)


def changed(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def swapped_for(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "truncated": lambda path: os.truncate(path, 40),
    "garbage": lambda path: path.write_bytes(bytes(range(256))),
    "huge": lambda path: os.truncate(path, 100 * GiB),
    "nested": lambda path: path.write_text("[" * 50_000),
    "newer": changed(version=2),
    "mistyped": changed(gpus={"x": {"budget": "lots"}}),
    "emptied": changed(gpus={}),
    "missing": os.unlink,
    "a FIFO": swapped_for(os.mkfifo),
    "a link": swapped_for(lambda path: path.symlink_to("/dev/zero")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_live_lease_that_cannot_be_read_claims_its_gpu_whole(build, damage):
    lab = build(2)
    holder, job = lab.holder("0.1, devices=[0]"), lab.process()
    holder.signal(signal.SIGSTOP)
    DAMAGE[damage](record_of(lab))
    with pytest.raises(AcquireTimeoutError, match="cannot be read"):
        job("acquire(0.1, devices=[0], timeout=0)")
    assert job("with acquire(timeout=0) as dev: pass\ndev.index") == 1
    if damage in ("garbage", "a link"):
        holder.signal(signal.SIGCONT)  # It mends its own entry.
    else:
        holder.kill()
    assert job("acquire(0.5, devices=[0], timeout=30).index") == 0


def test_a_ledger_of_version_1_is_read_and_unknown_keys_are_ignored(build):
    """The entry is made by hand, as docs/ledger.md describes it."""
    lab = build(1)
    lab.ledger.mkdir()
    lab.process(prelude="")(f"""
        import fcntl, json, os, zlib
        uuid, folder = {lab.machine.uuids[0]!r}, {str(lab.ledger)!r}
        name = f"{{folder}}/lease.0123456789abcdef.{{zlib.crc32(uuid.encode()):08x}}"
        os.mkfifo(name)
        fcntl.flock(os.open(name, os.O_RDWR), fcntl.LOCK_EX)
        record = dict(
            version=1, pid=7, user="ada", uid=1000, on_host=True, label="old", share=None,
            bytes=2**33, parent=None, since=1.0, granted=1.0, idle=False, from_the_future=[1],
            gpus={{uuid: dict(budget=2**33, held=0, outsiders=0, measured=1.0, colour="red")}},
        )
        open(folder + "/0123456789abcdef.json", "w").write(json.dumps(record))
    """)
    assert [(e["user"], e["label"], e["memory"]) for e in lab.leases()] == [("ada", "old", 8 * GiB)]
    assert lab.holder("'15GiB', timeout=0")("dev.index") == 0


def test_labels_are_cut_and_printed_as_inert_text(build):
    lab = build(1)
    lab.holder(r"label='\x1b[2J\n\u202e\ud800' + 'x' * 10**6")
    assert lab.leases()[0]["label"] == "?[2J???" + "x" * 193
    assert "\x1b" not in lab.waiter().said


def test_planted_links_are_never_followed(build):
    lab = build(1)
    victim = lab.folder / "victim"
    victim.write_text("precious")
    holder = lab.holder("0.25")
    id = record_of(lab).stem
    for name in (
        f"{id}.tmp",
        f"{id}.new",
        "lease.0123456789abcdef.all",
        "wait.0123456789abcdef.all",
    ):
        (lab.ledger / name).symlink_to(victim)
    holder("dev.resize(0.5)")
    lock = lab.ledger / "lock"
    lock.unlink()
    lock.hardlink_to(victim)
    holder("dev.resize(0.25)")
    lock.unlink()
    lock.symlink_to(victim)
    with pytest.raises(LedgerError, match="never followed"):
        holder("dev.resize(0.5)")
    assert victim.read_text() == "precious"
    (lab.ledger / "simulated-1x8192MiB").symlink_to(lab.folder)
    with pytest.raises(LedgerError, match="link"):
        lab.holder(GPUSESSION_SIMULATE="1x8GiB")


def test_a_deleted_folder_is_rebuilt_and_nothing_is_granted_twice(build):
    lab = build(2)
    stopped, running = lab.holder("0.6, devices=[0]"), lab.holder("0.6, devices=[1]")
    waiters, job = [lab.waiter("0.6"), lab.waiter("0.6")], lab.process()
    job("status()")
    stopped.signal(signal.SIGSTOP)
    shutil.rmtree(lab.ledger, ignore_errors=True)
    with pytest.raises(AcquireTimeoutError):
        job("acquire(0.6, timeout=0)")
    eventually(lambda: [lease["pid"] for lease in lab.leases()] == [None, running.pid])
    eventually(
        lambda: [entry["pid"] for entry in lab.status()["queue"]] == [w.pid for w in waiters]
    )
    stopped.signal(signal.SIGCONT)
    eventually(lambda: [lease["pid"] for lease in lab.leases()] == [stopped.pid, running.pid])
    assert not any(waiter.done() for waiter in waiters)
    running.kill()
    assert waiters[0].result() == 1


@pytest.mark.parametrize("held", [0, 1])
def test_a_lone_request_avoids_the_gpu_of_a_lease_whose_entry_was_deleted(build, held):
    lab = build(2)
    lab.holder(f"0.6, devices=[{held}]").signal(signal.SIGSTOP)
    shutil.rmtree(lab.ledger)
    assert lab.process()("acquire(0.6, timeout=0).index") == 1 - held


@needs_namespaces
@pytest.mark.parametrize(
    ("fault", "words"),
    [("cat /dev/zero > {0}/ballast", "No space left"), ("mount -o bind,ro {0} {0}", "Read-only")],
)
def test_a_full_or_read_only_disk_is_a_clear_error(build, fault, words):
    lab = build(1)
    lab.ledger.mkdir()
    job = lab.process(prefix=("unshare", "--mount"))
    job(f"os.system('mount -t tmpfs -o size=64k none {lab.ledger}'); dev = acquire(0.5)")
    job(f"os.system('{fault.format(lab.ledger)}')")
    with pytest.raises(LedgerError, match=words):
        job("dev.resize(0.6)")
    assert job("dev.memory == status().gpus[0].leases[0].memory")
    assert job("dev.release(); status().gpus[0].leases") == ()
    job(f"os.system('{fault.format(lab.ledger)}')")
    with pytest.raises(LedgerError, match=words):
        job("acquire(0.5)")
    assert job("current(), os.getenv('CUDA_VISIBLE_DEVICES')") == (None, None)


@needs_root
def test_a_folder_that_shuts_a_user_out_is_an_error_and_no_private_ledger(build):
    lab = build(1)
    lab.ledger.mkdir(mode=0o755)
    with pytest.raises(LedgerError, match="mode 0777"):
        lab.user(1001)("acquire(0.5)")


def test_a_flooded_folder_is_an_error(build):
    lab = build(1)
    lab.ledger.mkdir()
    for number in range(20_481):
        (lab.ledger / str(number)).touch()
    with pytest.raises(LedgerError, match="more than 20480 files"):
        lab.holder()


def test_a_grant_made_under_a_deleted_lock_does_not_stand(build):
    lab = build(1)
    slow = lab.process()
    slow.start("""
        import signal
        from gpusession._core import queue
        def stop_once(*arguments, decide=queue.decide):
            queue.decide = decide
            os.kill(os.getpid(), signal.SIGSTOP)
            return decide(*arguments)
        queue.decide = stop_once
        acquire(timeout=0)
    """)
    eventually(lambda: psutil.Process(slow.pid).status() == psutil.STATUS_STOPPED)
    (lab.ledger / "lock").unlink()
    quick = lab.holder()
    slow.signal(signal.SIGCONT)
    with pytest.raises(AcquireTimeoutError):
        slow.result()
    assert [lease["pid"] for lease in lab.leases()] == [quick.pid]


@needs_root
def test_missing_parents_of_the_folder_are_made_for_everyone(build):
    lab = build(1)
    lab.env["GPUSESSION_DIR"] = str(lab.folder / "a" / "b" / "ledger")
    assert [lab.user(uid, 0o077)("acquire(0.5).index") for uid in (1001, 1002)] == [0, 0]


def test_leases_that_are_granted_during_a_read_are_not_taken_for_deleted_ones(build):
    lab = build(1)
    reader, claimants = lab.process(), [lab.process() for _ in range(3)]
    reader(f"""
        from gpusession._ledger import ledger
        scan, gate, scans = ledger.scan, {str(lab.folder / "gate")!r}, []

        def scan_and_wait(*arguments):
            scans.append(scan(*arguments))
            if len(scans) <= 3:
                os.mkdir(gate)
                while os.path.exists(gate):
                    time.sleep(0.02)
            return scans[-1]
    """)
    lab.holder("0.1, label='first'")
    reader.start("ledger.scan = scan_and_wait; [lease.label for lease in status().gpus[0].leases]")
    for claimant in claimants:
        eventually(lambda: (lab.folder / "gate").exists() or reader.done())
        assert not reader.done(), reader.result()
        claimant("dev = acquire(0.1, label='late')")
        (lab.folder / "gate").rmdir()
    assert sorted(reader.result()) == ["first", "late", "late", "late"]
