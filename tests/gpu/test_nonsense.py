"""Whatever NVML answers, no command crashes and no memory is granted that is in use."""

from pathlib import Path

import pynvml
import pytest
from hypothesis import given, settings, strategies as st

from gpusession import NoGpuError
from testbed.standin import GiB, Gpu, MiB, nonsense

OFFER = 24 * GiB - 256 * MiB
TRY_EVERYTHING = """
import contextlib, io, multiprocessing
from gpusession import _cli, _doctor
from testbed.standin import nonsense

def granted(*arguments, **options):
    with contextlib.suppress(gpusession.GpuSessionError):
        with acquire(*arguments, timeout=0, **options) as dev:
            return dev.memory
    return 0

def everything(faults):
    for fault in faults:
        nonsense.spoil(*fault)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for command in (["status"], ["status", "--json"], ["spark-discover"]):
            with contextlib.suppress(SystemExit):
                _cli.main(command)
    _doctor.server.examine(_doctor.Report())
    sizes = [granted(mem) for mem in (None, 0.6, "14GiB", "2GiB")] + [granted(0.1, count=2)]
    return sizes, printed.getvalue()

def with_faults(faults):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(everything, [faults])

everything([])  # So that each fork finds the modules loaded.
gpusession._gpu.machine._nvml.cache_clear()
"""
OLD_PYNVML = f"{Path(pynvml.__file__).read_text()}\ndel nvmlMemory_v2"
FAULT = st.tuples(st.sampled_from(nonsense.PLACES), st.sampled_from(nonsense.VALUES))


@pytest.fixture
def attempt(build):
    """Each card has 11 GiB in use, so the first three requests must always be refused."""
    lab = build(2)
    for gpu in range(2):
        lab.outsider(gpu, 11 * GiB - 500 * MiB)
    (job := lab.process())(TRY_EVERYTHING)

    def attempt(faults):
        sizes, printed = job(f"with_faults({faults!r})")
        assert sizes[:3] == [0, 0, 0], faults
        assert "\x1b" not in printed
        return sizes[3]

    assert attempt([]) == 2 * GiB
    return attempt


def test_several_bad_answers_at_once(attempt):
    @settings(max_examples=60)
    @given(st.lists(FAULT, min_size=1, max_size=8))
    def check(faults):
        attempt([(*place, value) for place, value in faults])

    check()


@pytest.mark.slow
def test_one_bad_answer_stops_claims_only_if_it_is_essential(attempt):
    essential = [("DeviceGetCount", None), ("DeviceGetUUID", None)]
    essential += [("DeviceGetMemoryInfo", None), ("DeviceGetMemoryInfo", "total")]
    for place in nonsense.PLACES:
        for value in nonsense.VALUES:
            lost = place in essential or (place[0], value) == (essential[2][0], nonsense.FAILS)
            assert attempt([(*place, value)]) == (0 if lost else 2 * GiB), (place, value)


def test_a_name_that_is_not_text(build):
    lab = build(Gpu(name="\udcf8\udc95\udca0"))
    assert lab.holder("0.5")("dev.name") == "NVIDIA GPU 0"
    assert "NVIDIA GPU 0" in lab.command("status").stdout


def test_process_entries_of_the_wrong_width_are_not_counted_twice(build):
    lab = build(Gpu(), wide_entries=True)
    quarters = [lab.holder("0.25, timeout=0", uses=5 * GiB) for _ in range(4)]
    assert [quarter("dev.memory") for quarter in quarters] == [OFFER // 4] * 4


def with_pynvml(lab, source):
    (lab.folder / "pynvml.py").write_text(source)
    lab.env["PYTHONPATH"] = f"{lab.folder}:{lab.env['PYTHONPATH']}"
    return lab


def test_an_old_pynvml_does_not_matter_without_a_driver(build):
    lab = with_pynvml(build(1, init_error=9), OLD_PYNVML)
    assert lab.holder("fallback='cpu'")("dev.device") == "cpu"


@pytest.mark.parametrize("source", [OLD_PYNVML, "print 'Python 2'"], ids=["old", "broken"])
def test_another_pynvml_is_named(build, source):
    lab = with_pynvml(build(1), source)
    with pytest.raises(NoGpuError, match="pip uninstall nvidia-ml-py3 pynvml"):
        lab.holder("fallback='cpu'")
    for command in ("status", "doctor"):
        done = lab.command(command)
        assert "pip uninstall" in done.stdout + done.stderr
        assert "Traceback" not in done.stderr
