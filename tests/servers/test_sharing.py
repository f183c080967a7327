"""How workers give way to the other people on a host."""

from testbed.lab import eventually
from testbed.standin import GiB

from .client import connect, starts


def arrive(host, arguments=""):
    return host.waiter(arguments, GPUSESSION_STATE=str(host.folder / "colleague"))


def test_a_colleague_waits_for_one_task_and_the_sweep_then_goes_on(servers):
    host = servers.add("a")
    user = connect(servers, "['a']")
    user("futures = sweep([0], until='go')")
    eventually(lambda: starts(servers))
    user("futures += sweep(range(1, 6))")
    eventually(lambda: host.status()["queue"])  # The sweep's next worker is ahead of the colleague.
    colleague = arrive(host)
    eventually(lambda: "paused" in user("statuses()"))
    (servers.folder / "go").touch()
    colleague.result()
    assert starts(servers) == [0]
    assert user("futures[0].result()")["number"] == 0
    assert eventually(lambda: host.status()["queue"])
    colleague("dev.release()")
    assert len(user("client.gather(futures)")) == 6
    assert sorted(starts(servers)) == list(range(6))
    assert host.machine.peak(0) < GiB


def test_only_as_many_workers_leave_as_the_colleague_needs(servers):
    host = servers.add("a")
    user = connect(servers, "['a'], mem=0.5")
    user("futures = sweep([0], until='first') + sweep([1], until='second')")
    eventually(lambda: len(starts(servers)) == 2)
    user("futures += sweep([2, 3])")
    colleague = arrive(host, "0.5")
    eventually(lambda: user("statuses()") == ["paused", "paused"])
    (servers.folder / "first").touch()
    colleague.result()
    eventually(lambda: user("statuses()") == ["running"])
    (servers.folder / "second").touch()
    assert len({result["pid"] for result in user("client.gather(futures[1:])")}) == 1


def test_a_worker_that_has_waited_its_turn_runs_a_task_before_it_leaves(servers):
    host = servers.add("a")
    blocker = host.colleague()
    user = connect(servers, "['a']")
    user("futures = sweep(range(3), seconds=1)")
    eventually(lambda: host.status()["queue"])
    colleague = arrive(host)
    blocker("dev.release()")
    colleague.result()
    assert len(starts(servers)) == 1


def test_a_normal_worker_stays_for_a_low_waiter(servers):
    host = servers.add("a")
    user = connect(servers, "['a']")
    user("futures = sweep([0], until='go')")
    eventually(lambda: starts(servers))
    low = host.process().wait_in_line(
        "import subprocess\n"
        "subprocess.run([sys.executable, '-m', 'gpusession', 'run', '--priority=low', 'true'])"
    )
    user("futures += sweep([1, 2], seconds=0.5)")
    (servers.folder / "go").touch()
    assert len({result["pid"] for result in user("client.gather(futures)")}) == 1
    assert low.result().returncode == 0


def test_a_low_worker_is_not_parked_and_leaves_after_its_task(servers):
    host = servers.add("a", parking=0.01)
    user = connect(servers, "['a'], priority='low'")
    user("futures = sweep([0], until='go')")
    eventually(lambda: starts(servers))
    user("futures += sweep([1, 2])")
    colleague = arrive(host)
    eventually(lambda: user("statuses()") == ["paused"])
    [lease] = host.leases()
    assert (lease["priority"], lease["can_park"]) == ("low", False)
    by_hand = host.command("park", host.history()[0]["id"])
    assert "cannot be parked" in by_hand.stderr
    (servers.folder / "go").touch()
    colleague.result()
    assert starts(servers) == [0]
    assert host.machine.parks == 0


def test_a_low_worker_is_not_paused_and_leaves_when_a_neighbour_works(servers):
    host = servers.add("a", parking=0.01)
    neighbour = host.colleague("0.5", uses=GiB)
    user = connect(servers, "['a'], mem=0.4, priority='low', max_workers=1")
    user("""
        def busy(folder):
            task(0, folder)
            pointer = cuda.alloc(GiB)
            while not os.path.exists(f"{folder}/go"):
                cuda.work(pointer)
                time.sleep(0.02)
        first = client.submit(busy, FOLDER)
    """)
    eventually(lambda: starts(servers))
    user("futures = sweep([1, 2])")
    neighbour.start(f"""
        while not os.path.exists({str(servers.folder / "quiet")!r}):
            cuda.work(pointer)
            time.sleep(0.02)
    """)
    eventually(lambda: user("statuses()") == ["paused"])
    assert not any(lease["paused"] for lease in host.leases())
    (servers.folder / "go").touch()
    user("first.result()")
    eventually(lambda: len(host.leases()) == 1 and host.status()["queue"])
    assert starts(servers) == [0]
    (servers.folder / "quiet").touch()
    assert len(user("client.gather(futures)")) == 2


def test_a_step_between_two_tasks_is_saved_when_its_worker_leaves(servers):
    host = servers.add("a")
    user = connect(servers, "['a']")
    user("""
        from dask import delayed
        step = delayed(task)(0, FOLDER, until="go")
        both = delayed(lambda first: [first, task(1, FOLDER)])(step)
        future = client.compute(both, optimize_graph=False)
    """)
    eventually(lambda: starts(servers))
    colleague = arrive(host)
    eventually(lambda: user("statuses()") == ["paused"])
    (servers.folder / "go").touch()
    colleague.result()
    colleague("dev.release()")
    first, second = user("future.result()")
    assert first["pid"] != second["pid"]
    assert starts(servers) == [0, 1]
