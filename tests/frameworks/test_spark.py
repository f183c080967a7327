"""Real PySpark: a local cluster of two executors, with worker reuse on, on stand-in GPUs."""

import sys
import tempfile
from pathlib import Path

import pytest

from gpusession import NoGpuError
from testbed.lab import Lab, eventually
from testbed.standin import GiB, Gpu, Machine, MiB

OFFER = 24 * GiB - 256 * MiB
CLUSTER = """
import pandas
from collections.abc import Iterator
from pyspark import BarrierTaskContext, TaskContext
from pyspark.sql import SparkSession
from pyspark.sql.functions import pandas_udf
from gpusession.integrations.spark import task

spark = SparkSession.builder.master("local-cluster[2,4,1024]").config(map={{
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.python.worker.reuse": "true",
    "spark.executor.cores": "4",
    "spark.worker.resource.gpu.discoveryScript": {script!r},
    "spark.worker.resource.gpu.amount": "2",
    "spark.executor.resource.gpu.amount": "2",
    "spark.task.resource.gpu.amount": "0.5",
}}).getOrCreate()
sc = spark.sparkContext
while len(sc._jsc.sc().statusTracker().getExecutorInfos()) < 3:
    time.sleep(0.2)

def address():
    return {uuids}[int(TaskContext.get().resources()["gpu"].addresses[0])]

def compute(nbytes):
    cuda.context()
    block = cuda.alloc(nbytes)
    time.sleep(0.3)
    cuda.free(block)
    return cuda.visible()[0]

@task
def fill(rows):
    dev = acquire()
    computed_on, attempt = compute(dev.memory - 500 * MiB), TaskContext.get().attemptNumber()
    yield address(), computed_on, dev.memory, attempt, sum(rows), os.getppid()
"""
TASK = """
from pyspark import TaskContext
from pyspark.resource import ResourceInformation
def given(*addresses):
    context = TaskContext._getOrCreate()
    context._resources = {"gpu": ResourceInformation("gpu", list(addresses))}
    context._taskAttemptId = (context._taskAttemptId or 0) + 1
"""


def bare(uuid):
    return uuid[4:].replace("-", "")


@pytest.fixture(scope="module")
def cluster():
    """Start a local cluster. Both workers discover the same GPUs, so each is handed out twice."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lab = Lab(folder, Machine(folder, [Gpu()] * 2))
        script = folder / "discover"
        script.write_text(lab.command("spark-discover", "--indices", "--script").stdout)
        script.chmod(0o755)
        settings = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
        driver = lab.process(**settings, SPARK_WORKER_DIR=name, SPARK_LOCAL_DIRS=name)
        try:
            start = CLUSTER.format(script=str(script), uuids=lab.machine.uuids)
            driver.start(start).result(within=200)
            yield lab, driver
            driver("spark.stop()")
        finally:
            lab.close()


def test_two_stages_each_task_on_its_own_gpu_and_within_its_share(cluster):
    lab, driver = cluster
    results = driver("""
        first = sc.parallelize(range(3000), 12).mapPartitions(fill)
        def second(rows):
            rows = list(rows)
            yield from rows
            yield from fill(iter([0]))
        first.repartition(12).mapPartitions(second).collect()
    """)
    assert len(results) == 24
    assert {address for address, *_ in results} == set(lab.machine.uuids)
    for address, computed_on, memory, attempt, *_ in results:
        assert computed_on == bare(address)
        assert memory == OFFER // 2
        assert attempt == 0
    assert sum(total for *_, total, _ in results) == sum(range(3000))
    assert len({worker for *_, worker in results}) < 24  # Spark did reuse its workers.
    assert lab.machine.refusals == 0
    assert lab.leases() == []


def test_pandas_udfs_barrier_stages_and_broadcasts(cluster):
    _, driver = cluster
    assert driver("""
        factor = sc.broadcast(3)

        @pandas_udf("long")
        @task
        def scale(batches: Iterator[pandas.Series]) -> Iterator[pandas.Series]:
            assert acquire().uuid == address()
            for batch in batches:
                yield batch * factor.value

        @pandas_udf("boolean")
        @task
        def placed(batch: pandas.Series) -> pandas.Series:
            return pandas.Series([acquire().uuid == address()] * len(batch))

        [tuple(row) for row in spark.range(0, 4, 1, 2).select(scale("id"), placed("id")).collect()]
    """) == [(n * 3, True) for n in range(4)]
    assert (
        driver("""
        @task
        def together(rows):
            with acquire() as dev:
                yield len(BarrierTaskContext.get().allGather(dev.uuid)), dev.uuid == address()
        sc.parallelize(range(2), 2).barrier().mapPartitions(together).collect()
    """)
        == [(2, True)] * 2
    )


@pytest.mark.parametrize("asker", ["later tasks", "another program"])
def test_a_plain_acquire_ends_with_its_task_and_the_worker_gives_way(cluster, asker):
    lab, driver = cluster
    [(address, computed_on)] = driver("""
        def keep(rows):
            list(rows)  # Spark keeps a worker only if it has read its input.
            acquire(0.75); cuda.context(); cuda.alloc(16 * GiB)
            yield address(), cuda.visible()[0]
        sc.parallelize([0], 1).mapPartitions(keep).collect()
    """)
    assert computed_on == bare(address)
    eventually(lambda: not lab.leases())
    assert lab.machine.used(address) > 16 * GiB
    if asker == "later tasks":
        assert len(driver("sc.parallelize(range(8), 8).mapPartitions(fill).collect()")) == 8
    else:
        lab.holder(f"devices={address!r}")("dev.release()")
    eventually(lambda: lab.machine.used(address) == 0)


def test_without_gpusession_everything_lands_on_gpu_0(cluster):
    lab, driver = cluster
    results = driver("""
        def unaware(rows):
            yield address(), compute(GiB)
        sc.parallelize(range(12), 12).mapPartitions(unaware).repartition(12).mapPartitions(
            lambda rows: [*rows, *unaware(rows)]
        ).collect()
    """)
    assert {address for address, _ in results} == set(lab.machine.uuids)
    assert {computed_on for _, computed_on in results} == {bare(lab.machine.uuids[0])}


# These set a worker's TaskContext themselves, since Spark cannot be told which worker gets a task.


def test_a_reused_worker_moves_if_it_can_and_refuses_if_it_is_bound(build):
    worker = build(2).process()
    assert worker(TASK + "given('1'); acquire(0.5).index") == 1
    assert worker("given('0'); acquire().index, current().memory, cuda.context()") == (
        0,
        OFFER,
        None,
    )
    pattern = r"spark\.task.*spark\.python\.worker\.reuse"
    with pytest.raises(Exception, match=pattern) as caught:
        worker("given('1'); acquire()")
    assert caught.typename == "ReselectionError"
    assert worker("given('0'); acquire(0.5).index") == 0


def test_several_addresses_and_a_renumbered_container(build):
    assert build(3).process()(TASK + "given('2', '1'); [g.index for g in acquire().gpus]") == [2, 1]
    lab = build(2)
    assert lab.process()(TASK + f"given({lab.machine.uuids[1]!r}); acquire().index") == 1
    boxed = build(2).process(NVIDIA_VISIBLE_DEVICES="4,5")
    assert boxed(TASK + "given('5'); acquire().index") == 1
    with pytest.raises(NoGpuError, match="more than one GPU"):
        build(2).process(NVIDIA_VISIBLE_DEVICES="1,2")(TASK + "given('1'); acquire()")


@pytest.mark.parametrize(
    ("code", "pattern"),
    [
        ("given('7'); acquire()", "'7', which is no GPU.*discoveryScript"),
        ("given('0'); acquire('99GiB')", "(?s)never give.*spark.task.resource.gpu.amount"),
        (
            "given('0'); from gpusession._schedulers.spark import Spark; "
            "Spark.amount = 0.01; acquire()",
            "(?s)context.*gpu.amount",
        ),
    ],
)
def test_what_cannot_work_names_the_spark_setting(build, code, pattern):
    with pytest.raises(Exception, match=pattern):
        build(2).process()(TASK + "gpusession.Session; " + code)


def test_a_decorated_method_that_leaves_a_thread_behind_still_returns(build):
    lab = build(1)
    assert (
        lab.process()("""
        from gpusession.integrations.spark import task
        class Model:
            @task
            def index(self):
                threading.Thread(target=time.sleep, args=(600,)).start()
                return acquire().index
        Model().index()
    """)
        == 0
    )
    assert lab.leases() == []
