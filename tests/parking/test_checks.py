"""Which drivers can park, and where."""

import pytest

from gpusession._parking import checks


@pytest.fixture
def host(tmp_path):
    """The kernel's list of devices on a host with two GPUs."""
    for name in ("0000:17:00.0", "0000:ca:00.0", "bind", "module", "new_id"):
        (tmp_path / "sys/bus/pci/drivers/nvidia" / name).mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize(
    ("version", "processor", "accessible"),
    [("570.86.10", "x86_64", 2), ("580.95.05", "x86_64", 1), ("595.45.04", "aarch64", 1)],
)
def test_a_driver_that_can_park_is_accepted(host, version, processor, accessible):
    assert checks.of_driver(version, processor, accessible, host) is None


@pytest.mark.parametrize(
    ("version", "processor", "accessible", "why"),
    [
        ("570.86.10", "x86_64", 1, "only 1 of the host's 2 GPUs"),
        ("575.51.03", "x86_64", 1, "needs driver 580"),
        ("580.95.05", "aarch64", 2, "needs driver 595"),
        ("595.45.04", "ppc64le", 2, "only on x86-64 and 64-bit ARM"),
        ("unknown", "x86_64", 2, "needs driver 570"),
    ],
)
def test_any_other_is_refused_with_the_reason(host, version, processor, accessible, why):
    assert why in checks.of_driver(version, processor, accessible, host)
