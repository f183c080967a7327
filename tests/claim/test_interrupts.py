"""Ctrl-C at any moment leaves at worst a live session that `release()` ends."""

import pytest

TRIAL = """
import json, random, signal, timeit, traceback
from gpusession._claim.process import PROCESS
from gpusession._os import descriptors, threads

PACKAGE = os.path.dirname(gpusession.__file__)

def interrupted_at(number, work):
    '''Throws KeyboardInterrupt at a line of gpusession's. False if the work had fewer lines.'''
    lines = iter(range(10**9))
    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return trace
    return catching(lambda: (sys.settrace(trace), work()))

def lines_of(work):
    '''The numbers of the first and of a random later visit to each line.'''
    visits, count = {}, iter(range(10**9))
    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            visits.setdefault((frame.f_code, frame.f_lineno), []).append(next(count))
        return trace
    catching(lambda: (sys.settrace(trace), work()))
    chance = random.Random(0)
    return sorted({n for found in visits.values() for n in (found[0], chance.choice(found))})

def catching(work):
    global kept
    try:
        try:
            work()
        finally:
            sys.settrace(None)
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt as error:
        kept = error  # A notebook keeps the traceback, and with it all that its frames hold.
        return error

def traces():
    threads.pause_all()  # The upkeep opens files of its own for a moment.
    now = status()
    found = {
        "environment": dict(os.environ),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "hooks": len(sys.meta_path),
        "Ctrl-Z": signal.getsignal(signal.SIGTSTP),
        "leases": [lease.pid for lease in now.gpus[0].leases],
        "queue": now.queue,
    }
    threads.resume_all()
    return found

def check(before, error):
    where = error and traceback.extract_tb(error.__traceback__)[-4:]
    where = [(os.path.basename(frame.filename), frame.lineno) for frame in where or ()]
    locks = PROCESS._lock, descriptors.LOCK, threads.GUARD
    assert not any(lock._is_owned() for lock in locks), where
    if dev := current():
        assert "gpusession" in [thread.name for thread in threading.enumerate()], where
        threads.pause_all()
        [mine] = (lease for lease in status().gpus[0].leases if lease.pid == os.getpid())
        cap = json.loads(os.environ["GPUSESSION_CAP"])["limits"][0]
        assert mine.memory == dev.memory and dev.memory - GiB <= cap < dev.memory, where
        dev.release()
    now = traces()
    if now != before:  # A thread whose start was cut short cannot be waited for.
        time.sleep(0.5)
        now = traces()
    assert now == before, (where, {key: now[key] for key in now if now[key] != before[key]})
    acquire(0.25, timeout=0).release()  # The ledger's lock is free.

def refused(call):
    try:
        call()
    except gpusession.AcquireTimeoutError:
        pass

def block(mem=0.5):
    with acquire(mem):
        pass

block()
"""
CASES = {
    "a claim": ("None", "acquire(0.25)"),
    "a claim that waits in vain": ("None", "refused(lambda: acquire(0.9, timeout=0.004))"),
    "growth": ("acquire(0.25)", "current().resize(0.5)"),
    "a shrink": ("acquire(0.5)", "current().resize(0.25)"),
    "growth in vain": ("acquire(0.25)", "refused(lambda: current().resize(0.9, timeout=0.004))"),
    "an inner block": ("acquire(0.25)", "block()"),
    "a release": ("acquire(0.25)", "current().release()"),
}


@pytest.mark.parametrize(
    ("case", "cuda_started"),
    [*((case, False) for case in CASES), ("a claim", True), ("a release", True)],
)
@pytest.mark.slow
def test_at_every_line(build, case, cuda_started):
    lab = build(1)
    lab.holder("0.5")
    prepare, work = CASES[case]
    job = lab.process()
    job(TRIAL + f"if {cuda_started}: acquire(0.25); cuda.context(); current().release()")
    if case in ("a claim that waits in vain", "a release"):
        # Otherwise the speed of the machine would decide which trials reach the store.
        job("from gpusession._claim import session_log; session_log._BURST = 10**9")
    numbers = job(f"""
        for _ in range(2):  # The first time, it also imports and fills caches.
            {prepare}; numbers = lines_of(lambda: {work}); current() and current().release()
        before = traces()
        numbers
    """)
    # One call for each line, so that the puppet's patience does not limit how many there are.
    trial = f"""
        {prepare}
        error = interrupted_at({{}}, lambda: {work})
        check(before, error)
        error is not None
    """
    assert sum(job(trial.format(number)) for number in numbers) > 100


@pytest.mark.slow
def test_from_a_timer_at_random_moments(build):
    lab = build(1)
    lab.holder("0.5")
    job = lab.process()
    job(TRIAL)
    assert (
        job("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        longest = min(timeit.repeat(block, number=1, repeat=30))
        before, chance, interrupts = traces(), random.Random(0), 0
        for _ in range(600):
            delay = chance.uniform(1e-6, longest)
            error = catching(lambda: (signal.setitimer(signal.ITIMER_REAL, delay), block()))
            check(before, error)
            interrupts += error is not None
        interrupts
    """)
        > 100
    )


def test_while_a_fork_waits_for_our_thread(build):
    job = build(1).holder("0.5")
    assert job("""
        from gpusession._os import threads
        def interrupt():
            pause_all(); raise KeyboardInterrupt
        pause_all, threads.pause_all = threads.pause_all, interrupt
        if (pid := os.fork()) == 0:
            os._exit(current() is not None)
        os.waitpid(pid, 0)[1], [thread.name for thread in threading.enumerate()]
    """) == (0, ["MainThread", "gpusession"])


def test_an_interrupted_inner_block_does_not_shrink_the_lease_later(build):
    job = build(1).process()
    assert job(
        TRIAL
        + """
dev, sizes = acquire("20GiB"), set()
for number in lines_of(lambda: block("2GiB")):
    interrupted_at(number, lambda: block("2GiB"))
    block("2GiB")
    sizes.add(dev.memory // GiB if current() else None)
sizes
"""
    ) == {20}
