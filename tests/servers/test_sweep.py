"""Sweeps on the real Dask: where tasks run, and what comes back."""

import collections

import pytest

from gpusession import AcquireTimeoutError, GpuSessionError, InvalidRequestError, TaskTimeoutError
from testbed.lab import ROOT, eventually
from testbed.standin import GiB, Gpu

from .client import becomes_empty, becomes_free, connect, script, seen_from, starts


def test_one_host_is_full_one_comes_free_and_one_is_killed(servers):
    full, later, doomed = (servers.add(name, Gpu(), Gpu()) for name in ("full", "later", "doomed"))
    full.colleague("count=2")
    later.colleague("devices=0")
    blocker = later.colleague("devices=1")
    doomed.colleague("devices=0")
    user = connect(servers, "['full', 'later', 'doomed'], mem='16GiB'")
    user("futures = sweep(range(10)); wait(futures); futures += sweep(range(10, 20), until='go')")
    eventually(lambda: len(starts(servers)) == 11, within=60)
    eventually(lambda: user("len(client.has_what()[keeper()])") == 10)
    servers.take_down("doomed")
    blocker("dev.release()")
    (servers.folder / "go").touch()

    results = user("client.gather(futures)")
    assert [result["number"] for result in results] == list(range(20))
    assert [result["host"] for result in results] == ["doomed"] * 10 + ["later"] * 10
    for result in results:
        uuid = servers.hosts[result["host"]].machine.uuids[1]
        assert result["gpus"] == [uuid.removeprefix("GPU-").replace("-", "")]
        assert result["cap"] == [15 * GiB]
    repeated = [number for number, n in collections.Counter(starts(servers)).items() if n > 1]
    assert repeated == starts(servers, "doomed")[-1:]
    assert "doomed is lost" in user.said
    assert eventually(lambda: not full.status()["queue"])


def test_results_outlive_their_workers_and_the_next_sweep_gets_new_ones(servers):
    host = servers.add("a")
    user = connect(servers, "['a']")
    user("import numpy; data = client.scatter(numpy.arange(3_000_000))")
    assert host.leases() == []
    user("futures = sweep(range(3)); doubled = client.submit(lambda x: 2 * x, data)")
    user("wait([*futures, doubled]); None")
    assert becomes_free(host)
    results = user("client.gather(futures)")
    assert len({result["pid"] for result in results}) == 1
    assert user("bool((doubled.result() == 2 * numpy.arange(3_000_000)).all())")
    assert user("client.submit(lambda x: int(x[-1]), doubled).result()") == 5_999_998
    assert sorted(starts(servers)) == [0, 1, 2]
    user("client.close(); cluster.close()")
    assert becomes_empty(host)
    assert [job["state"] for job in host.history()] == ["done", "done"]
    assert "Traceback" not in user.said
    assert "distributed." not in user.said


def test_the_keeper_drops_a_result_with_its_future(servers):
    """These are released as soon as they are done, which is while they are being copied."""
    servers.add("a")
    user = connect(servers, "['a']")
    user("for _ in range(20): wait(client.submit(os.urandom, 20 * MiB, pure=False))")
    held = "client.run(lambda dask_worker: len(dask_worker.data), workers=[keeper()]).popitem()[1]"
    assert eventually(lambda: user(held) == 0, within=10)
    assert "distributed." not in user.said


def test_workers_fill_the_room_up_to_max_workers_and_each_runs_one_task(servers):
    hosts = [servers.add("a"), servers.add("b")]
    user = connect(servers, "'a,b', mem=0.5, max_workers=3")
    user("futures = sweep(range(6), until='go')")
    eventually(lambda: len(starts(servers)) == 3, within=60)
    assert eventually(lambda: not any(host.status()["queue"] for host in hosts))
    # A fourth request may be granted, and hold its lease until it hears that it is not needed.
    assert eventually(lambda: sorted(len(host.leases()) for host in hosts) == [1, 2])
    assert len(starts(servers)) == 3
    (servers.folder / "go").touch()
    assert len({result["pid"] for result in user("client.gather(futures)")}) == 3


def test_a_task_is_at_home_and_may_start_processes(servers):
    host = servers.add("a")
    (servers.folder / "mine.py").write_text("def double(x): return 2 * x\n")
    user = script(servers, lab=host)
    user("os.chdir(FOLDER); sys.path[0] = ''; import mine")
    user("cluster = Cluster('localhost'); client = Client(cluster)")
    user("""
        def parent():
            import multiprocessing
            print("a line from a task")
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return os.getcwd(), pool.map(mine.double, [1, 2])
    """)
    assert user("client.submit(parent).result()") == (str(servers.folder), [2, 4])
    assert becomes_free(host)
    assert eventually(lambda: not host.detached("sleep"))  # Once killed, it needs a CPU to end.
    assert "[localhost] a line from a task\n" in user.said


def test_a_task_that_goes_wrong_fails_alone(servers):
    servers.add("a")
    servers.client.env["DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES"] = "0"
    user = connect(servers, "['a'], max_time=3")
    user("""
        raises = client.submit(int, "x")
        crashes = client.submit(os._exit, 3)
        endless = client.submit(time.sleep, 600)
        unpicklable = client.submit(lambda: threading.Lock())
        tied = client.submit(abs, 1, resources={"GPU": 1})
        futures = sweep(range(3))
    """)
    with pytest.raises(ValueError, match="invalid literal"):
        user("raises.result()")
    with pytest.raises(RuntimeError, match="KilledWorker"):
        user("crashes.result()")
    with pytest.raises(TaskTimeoutError, match="more than 3"):
        user("endless.result()")
    with pytest.raises(TypeError, match="Could not serialize"):
        user("unpicklable.result()")
    with pytest.raises(InvalidRequestError, match="resources"):
        user("tied.result()")
    for call in ("client.restart()", "client.retire_workers()", "cluster.scale(2)"):
        with pytest.raises(InvalidRequestError, match=r"by themselves|by itself"):
            user(call)
    assert len(user("client.gather(futures)")) == 3


def test_a_first_task_that_crashes_between_two_looks_does_not_cost_the_host(servers):
    servers.add("a")
    servers.client.env["DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES"] = "0"
    user = connect(servers, "['a']")
    user("from gpusession.integrations._dask import pool; pool._PERIOD = 5")
    with pytest.raises(RuntimeError, match="KilledWorker"):
        user("client.submit(os._exit, 3).result()")
    assert user("client.submit(abs, -1).result()") == 1
    assert "no more workers" not in user.said


def test_strict_ends_a_worker_that_exceeds_its_budget(servers):
    host = servers.add("a")
    servers.client.env["DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES"] = "0"
    user = connect(servers, "['a'], mem='2GiB', strict=True")
    user("def greedy(): cuda.context(); cuda.alloc(4 * GiB); time.sleep(600)")
    with pytest.raises(RuntimeError, match="KilledWorker"):
        user("client.submit(greedy).result()")
    assert eventually(lambda: "as --strict asks" in user.said)  # It comes by way of ssh.
    assert becomes_free(host)


def test_it_works_inside_a_running_loop_and_with_much_output(servers):
    """A notebook's cells run inside an event loop."""
    servers.add("a")
    user = script(servers)
    user("""
        import asyncio
        async def cell():
            with Cluster(["a"], address="127.0.0.1") as cluster, Client(cluster) as client:
                return client.submit(lambda: sys.stdout.write("@" * 5_000_000)).result()
    """)
    assert user("asyncio.run(cell())") == 5_000_000
    assert user.said.count("@") == 5_000_000


def test_a_result_that_cannot_be_fetched_is_an_error_and_holds_no_lease(servers):
    host = servers.add("a")
    servers.client.env["DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"] = "2s"
    user = connect(servers, "['a']")
    user("""
        async def behind_a_firewall():
            import distributed
            distributed.get_worker().listener.stop()
        future = client.submit(behind_a_firewall)
    """)
    eventually(lambda: user("future.status") == "error", within=60)
    with pytest.raises(GpuSessionError, match="could not be fetched"):
        user("future.result()")
    assert becomes_free(host)


def test_tasks_wait_for_no_longer_than_the_timeout(servers):
    blocker = servers.add("a").colleague()
    user = connect(servers, "['a'], timeout=1")
    with pytest.raises(AcquireTimeoutError, match=r"No host had room in time.\na: "):
        user("client.gather(sweep([0, 1]))")
    blocker("dev.release()")
    assert user("client.gather(sweep([2]))")[0]["number"] == 2


def test_the_example_of_a_function(servers):
    seen_from(servers.add("a"), "127.0.0.1")
    done = servers.client.run(ROOT / "examples/servers/sweep.py", "a")
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 7
    assert done.stdout.endswith("best rate: 0.3\n")


def test_the_example_of_a_file_of_commands(servers):
    host = servers.add("a", Gpu(), Gpu())
    host.colleague("devices=0")
    seen_from(host, "127.0.0.1")
    pinned = "echo $CUDA_VISIBLE_DEVICES | tee -a seen"
    (servers.folder / "jobs.txt").write_text(f"# Jobs\n{pinned}\n{pinned}\necho oh >&2; exit 3\n")
    example = ROOT / "examples/servers/commands.py"
    done = servers.client.run(example, "a", "jobs.txt", cwd=servers.folder)
    logs = {log.name: log.read_text() for log in (servers.folder / "logs").iterdir()}
    assert logs == {"2.log": "1\n", "3.log": "1\n", "4.log": "oh\n"}
    assert (servers.folder / "seen").read_text() == "1\n1\n"
    assert "logs/4.log: exit code 3" in done.stdout
    assert done.returncode == 1
