"""House rules among real processes."""

import getpass
import sys

import pytest

from gpusession import AcquireTimeoutError, NoGpuError
from testbed.lab import eventually, needs_root
from testbed.standin import GiB
from tests.jobs.test_auto import IMPORT, JOB
from tests.parking.conftest import Job, start_low

slow = pytest.mark.slow
ME = getpass.getuser()
NOT_FOR_ME = "[[reserve]]\ngpus = [0]\nusers = ['nobody']\nreason = 'deadline'\n"


@pytest.fixture
def lab(build):
    lab = build(2, parking=0.0)
    lab.env["GPUSESSION_POLICY"] = str(lab.folder / "policy.toml")
    return lab


def rule(lab, text):
    (lab.folder / "policy.toml").write_text(text)


def test_a_user_at_the_limit_waits_is_told_why_and_follows_a_change(lab):
    rule(lab, "[limit]\ngpus = 1")
    for _ in range(2):
        lab.holder("0.5")
    waiter = lab.waiter("0.5")
    assert f"the house rules allow {ME} 1 GPU, and {ME} holds 1 GPU" in waiter.said
    screen = " ".join(lab.command("status").stdout.split())
    assert "held back: GPU 0,1: the house rules allow" in screen
    assert "Each user may hold 1 GPU." in screen
    rule(lab, f"[limit]\ngpus = 1\nusers = {{ {ME} = 1.5 }}")
    waiter.result(30)


def test_a_claim_that_does_not_see_the_file_keeps_no_room_for_a_waiter_that_it_holds_back(lab):
    rule(lab, "[limit]\ngpus = 1")
    lab.holder()
    waiter = lab.waiter()
    unruled = lab.holder("timeout=0", GPUSESSION_POLICY="")
    assert unruled("dev.index") == 1
    unruled.kill()
    (lab.folder / "policy.toml").unlink()
    waiter.result(30)


def test_a_size_in_bytes_counts_as_its_part_of_a_simulated_gpu(lab):
    rule(lab, "[limit]\ngpus = 0.5")
    lab.holder("'12GiB'", GPUSESSION_SIMULATE="2x24GiB")
    with pytest.raises(AcquireTimeoutError, match=r"holds 0\.5 GPUs"):
        lab.holder("'1GiB', timeout=0", GPUSESSION_SIMULATE="2x24GiB")


def test_low_priority_is_advised_only_where_it_is_outside_the_limit(lab):
    rule(lab, "[limit]\ngpus = 0.5")
    assert "low priority" in lab.command("run", "true").stderr
    assert "Ask for less. " in lab.command("run", "--count", 2, "true").stderr


def test_a_request_above_the_limit_is_refused_through_every_door(lab):
    rule(lab, "[limit]\ngpus = 0.5")
    holder = lab.holder("0.4")
    for code in ("dev.resize(0.6)", "gpusession.Executor(0.2).submit(abs, 1).result()"):
        with pytest.raises(NoGpuError, match="Your limit"):
            holder(code)
    with pytest.raises(NoGpuError, match=r"allow \S+ 0.5 GPUs"):
        lab.holder()
    for command in ("run", "submit"):
        assert "Your limit" in lab.command(command, "true").stderr


@slow
def test_a_queued_job_beneath_which_the_limit_is_lowered_waits_and_holds_up_no_other(lab):
    rule(lab, "")
    holder = lab.colleague("count=2")
    large = lab.submit("--file", "-", stdin="true\ntrue")
    rule(lab, "[limit]\ngpus = 0.5")
    [low] = lab.submit("--priority", "low", "true")
    holder.kill()
    eventually(lambda: lab.states()[low] == "done")
    # The large job's own supervisor notes this, and the low job does not wait for it.
    note = f"Job {large[0]} cannot start yet. GPU 0,1: the house"
    eventually(lambda: note in lab.command("history").stderr)
    assert "no end set" in lab.status()["queue"][0]["held_back"]
    waits_for = [job["waits_for"] for job in lab.history("--queued")]
    assert waits_for == ["a rule: see status", f"job {large[0]} to start"]
    rule(lab, "")
    eventually(lambda: [lab.states()[id] for id in large] == ["done"] * 2)


@slow
def test_a_job_that_is_edited_to_fit_the_limit_passes_the_rest_of_its_batch(lab):
    rule(lab, "")
    outsiders = [lab.outsider(gpu, 22 * GiB) for gpu in (0, 1)]
    first, second, edited = lab.submit("--file", "-", stdin="true\ntrue\ntrue")
    rule(lab, "[limit]\ngpus = 0.5")
    assert lab.command("edit", edited, "--mem", "2G").returncode == 0

    def waits_for():
        return {job["id"]: job["waits_for"] for job in lab.history("--queued")}

    def place_of_the_edited():
        return [waiter["pid"] for waiter in lab.status()["queue"] if waiter["job"] == edited]

    expected = {first: "a rule: see status", second: f"job {first} to start", edited: "room"}
    eventually(lambda: waits_for() == expected)
    place = eventually(place_of_the_edited)
    assert lab.command("cancel", first).returncode == 0
    eventually(lambda: waits_for() == {second: "a rule: see status", edited: "room"})
    assert eventually(place_of_the_edited) == place
    outsiders[0].kill()
    eventually(lambda: lab.states() == {first: "cancelled", second: "queued", edited: "done"})


@slow
def test_auto_and_its_retries_stay_within_the_limit(lab):
    rule(lab, "[limit]\ngpus = 0.5")
    for need in (1, 50):
        lab.command("run", "--mem", "auto", *JOB, need)
    first, second = lab.history()
    assert first["memory"] == second["memory"] == 12 * GiB
    assert second["state"] == "failed"
    assert second["attempts"] > 1
    lab.colleague("'4GiB'")
    new_job = "gpusession.Executor('auto').submit(need, 1).result()"
    assert 6 * GiB < lab.process()(IMPORT + new_job) < 8 * GiB


def test_auto_takes_what_the_limit_leaves_while_its_users_reserved_gpu_is_taken(lab):
    rule(lab, f"[limit]\ngpus = 0.5\n[[reserve]]\ngpus = [1]\nusers = ['{ME}']")
    lab.command("run", "--mem", "auto", "--label", "first", "true")
    lab.colleague()
    lab.command("run", "--mem", "auto", "--timeout", 0, "true")
    first, second = (job for job in lab.history() if job["kind"] == "run")
    assert first["gpus"] == [1]
    assert first["memory"] > 23 * GiB
    assert (second["gpus"], second["memory"]) == ([0], 12 * GiB)


@slow
def test_a_low_job_borrows_a_reserved_gpu_and_comes_back_whatever_the_rules_say(lab):
    rule(lab, "[limit]\ngpus = 0\n" + NOT_FOR_ME)
    id = start_low(lab, job := Job(lab), "--devices", 0)
    assert lab.command("park", id).returncode == 0
    rule(lab, "[[reserve]]\ngpus = [0]\nreason = 'repair'")
    assert "out of service (repair), with no end set. 1 job is still there." in " ".join(
        lab.command("status").stdout.split()
    )
    lab.command("resume", id)
    job.check_runs()


@slow
def test_a_low_job_that_proves_impossible_to_park_counts(lab):
    rule(lab, "[limit]\ngpus = 0.5")
    id = start_low(lab, Job(lab, "job", 500, "managed"))
    lab.colleague("'2GiB', timeout=0").kill()
    assert lab.command("park", id).returncode == 1
    eventually(lambda: lab.leases()[0]["counts_although_low"])
    with pytest.raises(AcquireTimeoutError, match="the house rules allow"):
        lab.colleague("'2GiB', timeout=0")


@slow
def test_a_job_whose_time_limit_reaches_into_a_reservation_goes_elsewhere(lab):
    rule(lab, NOT_FOR_ME + "start = 2090-01-01")
    for limit in ("1h", "30000d"):
        assert lab.command("run", "--max-time", limit, "true").returncode == 0
    assert [job["gpus"] for job in lab.history()] == [[0], [1]]


def test_a_mistake_is_named_by_a_claim_status_and_doctor_and_stops_nobody(lab):
    rule(lab, "[limit]\ngpus = 0\nuser = 3")
    assert lab.holder().said.count("unknown key `user`") == 1
    assert "unknown key `user`" in lab.status()["policy"]["problem"]


@slow
def test_doctor_checks_the_file(lab):
    rule(lab, "[limit]\ngpu = 1")
    assert "unknown key `gpu`" in lab.command("doctor", "--python", sys.executable).stdout
    rule(lab, "[[reserve]]\ngpus = [7]\nusers = ['no-such-user']")
    said = lab.command("doctor").stdout
    assert "reserves GPU 7" in said
    assert "has no account" in said


@needs_root
@slow
def test_a_waiter_that_the_limit_holds_back_blocks_nobody(lab):
    rule(lab, "[limit]\ngpus = 1")
    first, second, other = (lab.user(uid) for uid in (60001, 60001, 60002))
    first("acquire().index")
    second.wait_in_line("acquire().index")
    assert other("acquire(timeout=0).index") == 1


@needs_root
def test_the_user_who_holds_least_gets_the_next_free_gpu(build):
    lab = build(2)
    holders = [lab.user(60001) for _ in range(2)]
    for holder in holders:
        holder("acquire().index")
    greedy = lab.user(60001).wait_in_line("acquire().index")
    newcomer = lab.user(60002).wait_in_line("acquire().index")
    assert "number 1 in line" in newcomer.said
    assert [waiter["pid"] for waiter in lab.status()["queue"]] == [newcomer.pid, greedy.pid]
    holders[1].kill()
    assert newcomer.result() == 1
    assert not greedy.done()


@slow
def test_auto_is_not_squeezed_below_what_it_is_known_to_need(lab):
    rule(lab, "")
    assert lab.command("run", "--mem", "auto", *JOB, 15).returncode == 0
    rule(lab, "[limit]\ngpus = 0.5")
    assert "Your limit" in lab.command("run", "--mem", "auto", *JOB, 15).stderr
