"""Arguments are read as people write them, or refused with the likely meaning."""

import math
import pickle

import numpy
import pytest
from hypothesis import given, strategies as st

import gpusession
from gpusession import InvalidRequestError
from gpusession._core.model import Reason
from gpusession._core.request import parse_request
from gpusession._core.sizes import LEAST_BUDGET, GiB, MiB, Size, allowance, budget_for, parse_mem

FRAMEWORKS = ("torch", "tensorflow", "jax", "cupy")


@pytest.mark.parametrize(
    "mem", [0.25, "0.25", " .25 ", "25%", "25 %", "2.5e-1", numpy.float32(0.25)]
)
def test_shares(mem):
    assert parse_mem(mem) == Size(share=0.25)


@pytest.mark.parametrize(
    ("mem", "nbytes"),
    [
        ("8GiB", 8 * GiB),
        ("8G", 8 * GiB),
        ("8Gi", 8 * GiB),
        ("8 gb", 8 * 10**9),
        ("8\u00a0GB\r\n", 8 * 10**9),
        ("2048MiB", 2 * GiB),
        ("1.5g", 1536 * MiB),
        (2 * GiB, 2 * GiB),
        (str(2 * GiB), 2 * GiB),
        (numpy.int64(2 * GiB), 2 * GiB),
    ],
)
def test_sizes(mem, nbytes):
    assert parse_mem(mem) == Size(nbytes=nbytes)


@pytest.mark.parametrize(
    ("mem", "advice"),
    [
        (8, "'8GiB'"),
        ("8", "'8GiB'"),
        (8.0, "'8GiB'"),
        (30, "'30%'"),
        (1, "1.0"),
        ("1", "1.0"),
        (4096, "'4096MiB'"),
        (8e9, "8000000000"),
        (True, "0.3"),
        (0, "positive"),
        (0.0, "positive"),
        (-0.5, "positive"),
        ("-2GiB", "positive"),
        (math.nan, "finite"),
        (math.inf, "finite"),
        ("1e999GiB", "8GiB"),
        ("0%", "more than"),
        ("120%", "at most"),
        ("256MiB", "context"),
        (2**20, "context"),
        ("0,3", "decimal point"),
        ("8 gigs", "8GiB"),
        ("", "0.3"),
        ([8], "list"),
    ],
)
def test_bad_mem_is_named_with_what_would_work(mem, advice):
    with pytest.raises(InvalidRequestError) as caught:
        parse_mem(mem)
    assert repr(mem) in str(caught.value)
    assert advice in str(caught.value)


@given(st.text("0123456789.,+-e% GgMiBb\u0663", max_size=12) | st.floats() | st.integers())
def test_any_mem_is_read_sensibly_or_refused(mem):
    try:
        size = parse_mem(mem)
    except InvalidRequestError:
        return
    assert 0 < size.share <= 1 if size.nbytes is None else size.nbytes >= LEAST_BUDGET


@given(st.integers(LEAST_BUDGET // MiB, 200_000))
def test_budget_for_undoes_the_allowance(mebibytes):
    budget = mebibytes * MiB
    assert budget - allowance(budget) > 0
    assert budget_for(budget - allowance(budget)) == budget


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("timeout", value)
            for value in (-1, "-1", "10x", "1m1m", "1h30", "", "nan", math.nan, True)
        ),
        *(("count", value) for value in (0, 1.5, "2", True)),
        *(("devices", value) for value in ([], "", -1, [0, "cuda:1"], 0.5, [True], b"0")),
        *(("backend", value) for value in ("mxnet", "keras", {}, {"torch": 0}, {"jax": "1"}, 3)),
        ("growth", "no"),
        ("label", 7),
        ("policy", "best"),
        ("fallback", True),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(InvalidRequestError) as caught:
        gpusession.acquire(**{name: value})
    assert f"{name}={value!r}" in str(caught.value)
    assert caught.value.fix


@pytest.mark.parametrize("devices", [[2, 0], (2, 0, 2), "2,0", "2, 0", "2 0", numpy.array([2, 0])])
def test_devices_keep_their_order(devices):
    assert parse_request(frameworks=FRAMEWORKS, devices=devices).devices == (2, 0)


def test_a_split_becomes_parts_of_one():
    request = parse_request(frameworks=FRAMEWORKS, backend={"PyTorch": 3, "cupy": 1})
    assert request.backends == {"torch": 0.75, "cupy": 0.25}


@pytest.mark.parametrize("name", [name for name in gpusession.__all__ if name.endswith("Error")])
def test_errors_survive_pickling(name):
    error = getattr(gpusession, name)("No room.", [Reason(0, "GPU-1", "full", "busy")], "Wait.")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, gpusession.GpuSessionError)
    assert (type(copy), copy.reasons) == (type(error), error.reasons)
    assert str(copy) == "No room.\n  GPU 0: busy\nWait."


def test_errors_can_be_caught_as_the_builtin_ones():
    assert issubclass(gpusession.InvalidRequestError, ValueError)
    assert issubclass(gpusession.AcquireTimeoutError, TimeoutError)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        *((text, 5400) for text in ("1h30m", "1H 30M", " 90m ", "1.5h", "5400", "5.4e3", "5400 s")),
        *(("90s", 90), ("2d", 172_800), ("1d1h1m1s", 90_061), ("0", 0), ("inf", math.inf)),
    ],
)
def test_durations(written, seconds):
    assert parse_request(timeout=written).timeout == seconds
