"""The pin only ever narrows what was inherited. The driver is the judge of what that means."""

import pytest

from gpusession import NoGpuError
from gpusession._core.model import Card
from gpusession._core.visibility import visible
from testbed.lab import eventually
from testbed.standin import GiB, Gpu

VISIBLE = """
try:
    seen = cuda.visible()
except cuda.CudaError:
    seen = []
seen
"""
ALLOWED = """
from gpusession._gpu.machine import Machine
[card.uuid for card in Machine().inherited()]
"""
LISTS = [
    *("2", "3,1", "1,7,2", " 0", "0 ", "0,", "0x", "1, 2", "7,0", "-1", "", "all", "NoDevFiles"),
    *("'0'", "0,0", "1,2,1", "{1}", "{2},{0}", "{1},junk,{0}", "{1},{1}", "{short}", "{upper}"),
    "{bare}",
]


def bare(uuid):
    return uuid[4:].replace("-", "")


@pytest.mark.parametrize("written", LISTS)
def test_an_inherited_list_is_read_as_the_driver_reads_it(build, written):
    lab = build(4)
    uuid = lab.machine.uuids[3]
    value = written.format(*lab.machine.uuids, short=uuid[:9], upper=uuid.upper(), bare=uuid[4:])
    job = lab.process(CUDA_VISIBLE_DEVICES=value)
    assert list(map(bare, job(ALLOWED))) == job(VISIBLE)


@pytest.mark.parametrize(
    ("value", "allowed"), [("{}x", True), ("{} ", True), ("GPU-{bare}", True), ("{:.9} ", False)]
)
def test_spellings_of_a_uuid_as_measured_on_the_real_driver(value, allowed):
    card = Card(0, "GPU-0123abcd-0123-4567-89ab-0123456789ab", "any")
    assert visible(value.format(card.uuid, bare=bare(card.uuid)), [card]) == [card] * allowed


def test_the_pin_narrows_and_is_undone(build):
    lab = build(4)
    lab.holder("devices=[2]")
    job = lab.holder("0.5", CUDA_VISIBLE_DEVICES="2,3")
    assert job("os.environ['CUDA_VISIBLE_DEVICES'], os.environ['CUDA_DEVICE_ORDER']") == (
        "3",
        "PCI_BUS_ID",
    )
    job("dev.release()")
    assert job("os.environ['CUDA_VISIBLE_DEVICES'], os.getenv('CUDA_DEVICE_ORDER')") == (
        "2,3",
        None,
    )


@pytest.mark.parametrize(("value", "devices"), [("2,3", [0]), ("9", None), ("NoDevFiles", None)])
def test_the_pin_never_widens(build, value, devices):
    with pytest.raises(NoGpuError, match=f"CUDA_VISIBLE_DEVICES='{value}'"):
        build(4).process(CUDA_VISIBLE_DEVICES=value)(f"acquire(0.3, devices={devices})")


def test_on_mixed_cards_an_inherited_index_is_in_cudas_order(build):
    lab = build(Gpu(name="slow"), Gpu(name="fast", speed=1))
    job = lab.holder("0.5", uses=0, CUDA_VISIBLE_DEVICES="0")
    assert job("dev.index, dev.name") == (1, "fast")
    assert list(lab.machine.processes(1)) == [job.pid]
    by_bus = lab.holder("0.5", CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert by_bus("dev.name") == "slow"


def test_cards_of_one_name_may_still_be_mixed(build):
    lab = build(Gpu(8 * GiB), Gpu(16 * GiB, speed=1))
    assert lab.holder(CUDA_VISIBLE_DEVICES="0")("dev.index") == 1


def test_on_mixed_cards_the_pin_reaches_the_card_that_nvml_numbered(build):
    lab = build(Gpu(name="slow"), Gpu(name="fast", speed=1))
    assert lab.holder("devices=[0]")(VISIBLE) == [bare(lab.machine.uuids[0])]


def test_a_pin_that_the_script_overwrote_is_reported(build):
    job = build(2).holder("devices=[1]")
    job("os.environ['CUDA_VISIBLE_DEVICES'] = '0'; cuda.context()")
    eventually(lambda: "outside this lease" in job.said)
