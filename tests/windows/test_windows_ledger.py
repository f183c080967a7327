"""Locks, crashes and the queue."""

import ctypes
import os
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
from desk import Refused, eventually

from gpusession._os.files import Location
from gpusession._os.native import Folder
from gpusession._os.windows import api


def test_shares_fill_a_card_and_no_more(desk):
    first, _ = desk.holder("0.5, devices=1"), desk.holder("0.5, devices=1")
    third = desk.process()
    with pytest.raises(Refused, match="AcquireTimeoutError"):
        third("acquire(0.5, devices=1, timeout=0)")
    first("dev.release()")
    assert third("acquire(0.5, devices=1, timeout=0).index") == 1


def test_a_killed_holder_wakes_the_waiter_and_is_swept(desk):
    holder = desk.holder("devices=0")
    waiter = desk.waiter("devices=0")
    holder.kill()
    assert waiter.result() == 0
    assert [lease["pid"] for lease in desk.leases()] == [waiter.popen.pid]

    def is_empty_after_a_claim():
        waiter("dev.release(); dev = acquire(); dev.release()")
        return is_empty(desk)

    eventually(is_empty_after_a_claim)


def is_empty(desk):
    return os.listdir(desk.ledger) == ["lock"]


def test_a_child_does_not_keep_a_dead_parents_lease(desk):
    holder = desk.holder("0.5")
    child = holder("""
        argv = [sys.executable, "-c", "import time; time.sleep(60)"]
        null = subprocess.DEVNULL
        subprocess.Popen(argv, close_fds=False, stdin=null, stdout=null, stderr=null).pid
    """)
    try:
        holder.kill()
        eventually(lambda: not desk.leases(), within=5)
    finally:
        os.kill(child, 9)


def test_the_queue_keeps_its_order_and_drops_the_dead(desk):
    holder = desk.holder("devices=0")
    first, doomed, last = (desk.waiter("devices=0") for _ in range(3))
    time.sleep(3.5)  # Long enough for a waiter with no heartbeat to count as stopped.
    line = [(waiter["pid"], waiter["stopped"]) for waiter in desk.status()["queue"]]
    assert line == [(process.popen.pid, False) for process in (first, doomed, last)]
    doomed.kill()
    holder("dev.release()")
    assert first.result() == 0
    assert not last.done()
    first("dev.release()")
    assert last.result() == 0


def test_the_lock_names_a_stuck_holder_and_ends_with_it(desk):
    stuck = desk.process().start("""
        from gpusession._gpu.machine import Machine
        Machine().ledger.locked(lambda _: (print("in", file=sys.stderr), time.sleep(60)), None)
    """)
    eventually(lambda: "in" in stuck.said)
    other = desk.process()
    with pytest.raises(Refused, match=f"locked by pid {stuck.popen.pid}"):
        other("acquire(timeout=0)")
    stuck.kill()
    other("acquire(timeout=5)")


def test_a_crowd_never_shares_a_whole_card(desk):
    crowd = [desk.process() for _ in range(5)]
    for process in crowd:
        process("status()")
    for process in crowd:
        process.start(f"""
            for _ in range(8):
                with acquire() as dev:
                    seat = os.path.join({str(desk.folder)!r}, f"seat-{{dev.index}}")
                    os.mkdir(seat)
                    time.sleep(0.03)
                    os.rmdir(seat)
        """)
    for process in crowd:
        process.result()
    assert desk.leases() == []


def test_a_holder_registers_again_when_the_folder_is_deleted(desk):
    holder = desk.holder("0.5")
    shutil.rmtree(desk.ledger, ignore_errors=True)
    eventually(lambda: [lease["pid"] for lease in desk.leases()] == [holder.popen.pid], within=10)


def test_an_undisturbed_holder_finds_its_entry_intact(desk):
    assert desk.holder("0.5")("dev._lease.entry.intact()")


def test_a_resize_waits_for_a_reader_of_its_record(desk):
    holder = desk.holder("0.25")
    [record] = desk.ledger.glob("*.json")
    with open(record):
        holder.start("dev.resize('4GiB'); dev.memory")
        time.sleep(0.3)
    assert holder.result() == 4 * 2**30
    assert desk.leases()[0]["memory"] == 4 * 2**30


def test_a_removed_file_loses_its_name_while_it_is_open(desk):
    with Folder(Location(str(desk.ledger)), create=True) as folder:
        entry = folder.create_pipe("entry")
        folder.remove("entry")
        assert "entry" not in folder.names(10)
        entry.close()
        assert folder.names(10) == []


def test_a_file_in_the_ledgers_place_is_refused(desk):
    desk.ledger.touch()
    with pytest.raises(Refused, match=r"(?s)LedgerError.*Remove the file"):
        desk.holder("0.5")


def test_the_default_ledger_is_under_programdata(desk):
    ledger = Path(os.environ["PROGRAMDATA"], "gpusession")
    shutil.rmtree(ledger, ignore_errors=True)
    desk.holder("0.5", GPUSESSION_DIR="")
    assert len(list(ledger.glob("lease.*"))) == 1


def test_the_folder_and_its_files_are_made_for_everyone(desk):
    """Wine keeps no access lists, so this looks at what Windows is asked for."""
    with (
        mock.patch.object(api, "create_directory", wraps=api.create_directory) as folders,
        mock.patch.object(api, "create_file", wraps=api.create_file) as files,
        Folder(Location(str(desk.ledger)), create=True) as folder,
    ):
        folder.open_shared("lock").close()
        folder.create_pipe("entry").close()
        folder.write("record", b"{}", via="draft")
    asked = [folders.call_args.args[1], *(call.args[3] for call in files.call_args_list)]
    assert len(asked) == 4
    write, delete = 0x2, 0x10000
    for attributes in asked:
        assert rights_of_everyone(attributes._obj.descriptor) & (write | delete) == write | delete


def rights_of_everyone(descriptor):
    text, access_list = ctypes.c_wchar_p(), 4
    assert ctypes.WinDLL("advapi32").ConvertSecurityDescriptorToStringSecurityDescriptorW(
        ctypes.c_void_p(descriptor), 1, access_list, ctypes.byref(text), None
    )
    [rights] = re.findall(r"\(A;OICI;(\w+);;;WD\)", text.value)
    return int(rights, 16)
