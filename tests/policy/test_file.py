"""The policy file, as people save it."""

import datetime
import math
import os

import pytest

from gpusession import _policy
from gpusession._core.policy import Policy, Reservation

EXAMPLE = """
[limit]
gpus = 2
users = { USER1 = 4, "first.last" = 0.5 }

[[reserve]]
gpus = [3, "GPU-1A2B"]
users = ["USER2"]
start = 2027-01-20T09:00:00
end = 2027-01-28
reason = "paper deadline"
"""


def local(*parts):
    return datetime.datetime(*parts).timestamp()


def load(tmp_path, content):
    path = tmp_path / "policy.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return _policy.load(str(path))


@pytest.mark.parametrize(
    "saved", [EXAMPLE, EXAMPLE.replace("\n", "\r\n"), "\ufeff" + EXAMPLE.strip()], ids=len
)
def test_the_example_as_it_may_be_saved(tmp_path, saved):
    start, end = local(2027, 1, 20, 9), local(2027, 1, 29)
    reservation = Reservation((3, "gpu-1a2b"), ("USER2",), start, end, "paper deadline")
    policy = Policy(2, {"USER1": 4, "first.last": 0.5}, (reservation,))
    assert load(tmp_path, saved).policy == policy


@pytest.mark.parametrize(
    ("times", "start", "end"),
    [
        ("", -math.inf, math.inf),
        ("start = 2027-01-20\nend = 2027-01-20", local(2027, 1, 20), local(2027, 1, 21)),
        ("start = 1970-01-02 01:00:00+01:00", 86400, math.inf),
    ],
)
def test_times(tmp_path, times, start, end):
    [reservation] = load(tmp_path, f"[[reserve]]\ngpus = 0\n{times}").policy.reservations
    assert (reservation.start, reservation.end) == (start, end)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("[limit]\ngpus = two", "line 2"),
        ("[limits]\ngpus = 2", "`limits`"),
        ("[limit]\ngpu = 2", "`gpu`"),
        ("limit = 2", "`limit` must be a table"),
        ("[limit]\ngpus = -1", "`limit.gpus` is -1"),
        ("[limit]\ngpus = nan", "`limit.gpus` is nan"),
        ("[limit]\nusers = { a = '2' }", "`limit.users.a`"),
        ("[limit]\nusers = { first.last = 2 }", "in quotes"),
        ("[reserve]\ngpus = [0]", "double brackets"),
        ("[[reserve]]\nusers = ['a']", "number 1 needs `gpus`"),
        ("[[reserve]]\ngpus = ['A100']", "'A100'"),
        ("[[reserve]]\ngpus = [true]", "True"),
        ("[[reserve]]\ngpus = [0]\nusers = []", "`users` of"),
        ("[[reserve]]\ngpus = [0]\nend = '2027-01-20'", "no quotes"),
        ("[[reserve]]\ngpus = [0]\nend = 9999-12-31", "too far away"),
        ("[[reserve]]\ngpus = [0]\nstart = 2027-01-21\nend = 2027-01-20", "not after"),
        ("#\n# caf\xe9".encode("latin-1"), "Line 2 is not UTF-8"),
        ("[limit]".encode("utf-16"), "not UTF-8"),
        ('"\\u001b[2J" = 1', "unknown key"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_and_the_whole_file_is_ignored(tmp_path, content, named):
    file = load(tmp_path, content)
    assert file.policy is None
    assert named in file.problem
    assert "\x1b" not in file.problem


def test_what_is_not_a_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a file" in _policy.load(str(tmp_path / "pipe")).problem
    assert "No such file" in _policy.load(str(tmp_path / "none")).problem
