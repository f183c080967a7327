"""Simulated GPUs queue like real ones, and never pass for them."""

import os

import pytest

import gpusession
from gpusession.testing import simulate
from testbed.standin import GiB


def test_simulated_gpus_have_their_own_ledger_and_say_what_they_are(build):
    lab = build(1)
    lab.holder()
    simulated = {"GPUSESSION_SIMULATE": "2x8GiB"}
    first = lab.holder("timeout=0", **simulated)
    assert first("dev.simulated, dev.device, dev.memory") == (True, "cpu", 8 * GiB)
    assert first("os.environ['CUDA_VISIBLE_DEVICES']") == ""
    assert lab.holder("timeout=0", GPUSESSION_SIMULATE="2 x 8G")("dev.index") == 1
    waiter = lab.waiter("0.5", **simulated)
    with pytest.raises(gpusession.NoGpuError, match="simulated"):
        lab.process(**simulated)("acquire('9GiB')")
    for output in (waiter.said, first("repr(dev)"), first("repr(status())")):
        assert "simulated" in output
    first.kill()
    assert waiter.result() == 0
    assert len(lab.leases()) == 1


def test_simulate_cleans_up_after_itself():
    before = dict(os.environ)
    with simulate("2x16GiB"):
        session = gpusession.acquire(0.5)
        assert session.memory == 8 * GiB
        assert session.usage().current is None
        assert [gpu.available for gpu in gpusession.status().gpus] == [8 * GiB, 16 * GiB]
        with pytest.raises(gpusession.InvalidRequestError, match="session is live"), simulate():
            pass
    assert gpusession.current() is None
    assert dict(os.environ) == before


@simulate("1x8GiB")
def test_simulate_is_also_a_decorator():
    assert gpusession.acquire().memory == 8 * GiB
