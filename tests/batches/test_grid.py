"""``submit --grid``."""

import pytest

from gpusession import InvalidRequestError
from gpusession._queue.grid import expand

from .shortcuts import column, output, said


def values(specification):
    return [point.argv[0] for point in expand([f"x={specification}"], ["{x}"], None)]


def test_the_last_name_changes_fastest():
    points = expand(["a=1,2", "b=x,y"], ["{b}", "--a={a}"], "run {a}")
    assert points == [
        (["x", "--a=1"], "run 1"),
        (["y", "--a=1"], "run 1"),
        (["x", "--a=2"], "run 2"),
        (["y", "--a=2"], "run 2"),
    ]


@pytest.mark.parametrize(
    ("specification", "expected"),
    [
        ("0.10,1e-3,007,True", ["0.10", "1e-3", "007", "True"]),
        ("1..3,10", ["1", "2", "3", "10"]),
        ("1..-1", ["1", "0", "-1"]),
        ("08..10", ["08", "09", "10"]),
        ("../a,b..c,k=v", ["../a", "b..c", "k=v"]),
        (r"[1\,2],[3]", ["[1,2]", "[3]"]),
        (r"{x},\1", ["{x}", r"\1"]),
    ],
)
def test_values_stay_text(specification, expected):
    assert values(specification) == expected


def test_other_braces_stay():
    [point] = expand(["x=1"], ['{"k": {x}}', "{y}", "{}", "{ x }"], None)
    assert point.argv == ['{"k": 1}', "{y}", "{}", "{ x }"]


@pytest.mark.parametrize(
    ("specifications", "problem"),
    [
        (["x=1", "seed=1"], "seed is not used"),
        (["x=1", "x=2"], "given twice"),
        (["x"], "no name"),
        (["=1"], "no name"),
        (["x="], "empty value"),
        (["x=1,,2"], "empty value"),
        (["x=0.1..0.5"], "not a range"),
        (["x=1..10..2"], "not a range"),
        ([f"x=1..{'9' * 5000}"], "not a range"),
        (["x=0..100000"], "100,001 jobs"),
        (["x=1..999999999999999999"], "the most is 100,000"),
    ],
)
def test_a_bad_grid_is_refused(specifications, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        expand(specifications, ["{x}"], None)


def test_a_grid_of_the_largest_size_is_accepted():
    assert len(expand(["x=1..1000", "y=1..100"], ["{x}{y}"], None)) == 100_000


def test_no_value_passes_through_a_shell(lab):
    words = ["--label", "n={n}", "--grid", "n=a b,$(id);*", "--", "touch", "file {n}"]
    assert output(lab, "submit", "--dry-run", *words) == "touch 'file a b'\ntouch 'file $(id);*'\n"
    assert not lab.state.exists()

    lab.submit(*words)
    output(lab, "wait")
    assert {path.name for path in lab.folder.glob("file*")} == {"file a b", "file $(id);*"}
    assert column(lab, "label", "--label", "n={n}") == ["n=a b", "n=$(id);*"]


def test_a_grid_is_refused_for_lines_that_a_shell_runs(lab):
    words = "submit", "--grid", "n=1,2", "--file", "-"
    assert "passes through a shell" in said(lab, *words, stdin="echo {n}", code=2)


def test_every_program_of_a_grid_must_exist(lab):
    assert "no-such" in said(lab, "submit", "--grid", "p=true,no-such", "{p}", code=127)
    assert not lab.state.exists()
