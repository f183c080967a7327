"""`gpusession explain`: its files, its output and its exit codes."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
import tarfile

import pytest

from gpusession import explain
from gpusession._cli import main
from testbed.lab import ROOT

from .test_explain import CROWDED, HANDLE, HEALTHY, notebook


def command(*arguments, stdin=b""):
    argv = [sys.executable, "-m", "gpusession", "explain", *map(str, arguments)]
    return subprocess.run(argv, input=stdin, capture_output=True, cwd=ROOT)


def test_the_command_prints_json_for_a_file(tmp_path):
    (tmp_path / "log").write_text(CROWDED, encoding="utf-16")
    done = command(tmp_path / "log", "--json")
    assert done.returncode == 0
    assert json.loads(done.stdout) == {"causes": [vars(cause) for cause in explain(CROWDED)]}


def test_the_command_reports_on_standard_input_in_inert_text():
    done = command("-", stdin=f"\x1b]0;title\x07\x1b[31m{HANDLE}".encode())
    assert done.stdout.startswith(b"1. gpu_contention")
    assert b"\x1b" not in done.stdout


def test_the_command_succeeds_when_nothing_is_recognised():
    done = command("--json", stdin=HEALTHY.encode())
    assert done.returncode == 0
    assert json.loads(done.stdout) == {"causes": []}


@pytest.mark.parametrize("name", ["missing.log", "."])
def test_an_unreadable_path_gets_one_line(tmp_path, name):
    done = command(tmp_path / name)
    assert done.returncode == 2
    assert done.stdout == b""
    (line,) = done.stderr.splitlines()
    assert b"Cannot read" in line


def answer(log):
    return [vars(cause) for cause in explain(log)]


COMPRESSORS = {
    "log.gz": gzip.compress,
    "LOG.GZ": gzip.compress,
    "log.bz2": bz2.compress,
    "log.xz": lzma.compress,
}


@pytest.mark.parametrize(("name", "pack"), COMPRESSORS.items(), ids=COMPRESSORS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_compressed_log_is_read(tmp_path, capsys, name, pack, encoding):
    (tmp_path / name).write_bytes(pack(CROWDED.encode(encoding)))
    assert main(["explain", "--json", str(tmp_path / name)]) == 0
    assert json.loads(capsys.readouterr().out) == {"causes": answer(CROWDED)}


@pytest.mark.parametrize("suffix", [".zst", ".zip", ".ZIP", ".tar.zst", ".Z"])
def test_any_other_archive_is_refused_by_name(tmp_path, capsys, suffix):
    path = tmp_path / f"log{suffix}"
    path.write_bytes(lzma.compress(CROWDED.encode()))
    assert main(["explain", str(path)]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert f"a {path.suffix} archive" in err
    assert "Unpack it" in err


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("logs.tar", "w"),
        ("logs.tar.gz", "w:gz"),
        ("logs.tgz", "w:gz"),
        ("logs.tar.bz2", "w:bz2"),
        ("logs.tar.xz", "w:xz"),
    ],
)
def test_a_tar_file_is_read_as_one_log(logs, capsys, name, mode):
    """Each member has its own format, and the figures in one explain the error in another."""
    error, figures = CROWDED.split("Tried")
    (logs / "run").mkdir()
    (logs / "run/1.log").write_text(error, encoding="utf-16")
    (logs / "run/2.ipynb").write_text(json.dumps(notebook("Tried" + figures)))
    with tarfile.open(name, mode) as archive:
        archive.add("run")
    assert main(["explain", "--json", name]) == 0
    assert json.loads(capsys.readouterr().out) == {"causes": answer(CROWDED)}


def test_a_tar_file_may_be_piped_in(logs):
    with tarfile.open("logs.tar", "w") as archive:
        archive.add("a.log")
    done = command("--json", stdin=(logs / "logs.tar").read_bytes())
    assert json.loads(done.stdout) == {"causes": answer(CROWDED)}


def test_a_tar_file_with_a_wrong_checksum_is_refused(logs, capsys):
    with tarfile.open("logs.tgz", "w:gz") as archive:
        archive.add("b.log")
    packed = (logs / "logs.tgz").read_bytes()
    (logs / "logs.tgz").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    assert main(["explain", "logs.tgz"]) == 2
    assert "CRC check failed" in capsys.readouterr().err


def test_a_python_without_lzma_says_so(logs, capsys, monkeypatch):
    (logs / "log.xz").write_bytes(lzma.compress(CROWDED.encode()))
    monkeypatch.setitem(sys.modules, "lzma", None)
    assert main(["explain", "log.xz"]) == 2
    assert "lzma" in capsys.readouterr().err


@pytest.mark.parametrize(("start", "code"), [("start\n", 2), (HANDLE, 0)], ids=["nothing", "cause"])
def test_a_utf_16_log_with_utf_8_added_is_not_taken_for_a_healthy_one(logs, capsys, start, code):
    (logs / "mixed.log").write_bytes(start.encode("utf-16") + CROWDED.encode())
    assert main(["explain", "mixed.log"]) == code
    out, err = capsys.readouterr()
    assert "No known GPU failure" not in out
    assert "Cannot read all of 'mixed.log': it starts as UTF-16" in err


DAMAGES = {
    "cut": lambda packed: packed[:60],
    "corrupt": lambda packed: packed[:10] + b"\xff" * 60,
    "plain": lambda packed: b"plain text, with the name of an archive",
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("name", [*COMPRESSORS, "log.tar", "log.tgz"])
def test_a_damaged_archive_is_not_taken_for_a_healthy_log(tmp_path, capsys, name, damage):
    pack = COMPRESSORS.get(name, gzip.compress)
    (tmp_path / name).write_bytes(damage(pack(CROWDED.encode())))
    assert main(["explain", str(tmp_path / name)]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert "Cannot read" in err


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.log").write_text(CROWDED)
    (tmp_path / "b.log").write_text(HEALTHY)
    return tmp_path


def test_each_file_gets_its_answer_though_one_is_missing(logs, capsys):
    assert main(["explain", "--json", "a.log", "gone.log", "b.log"]) == 2
    first, gone, last = json.loads(capsys.readouterr().out)["files"]
    assert first == {"file": "a.log", "causes": answer(CROWDED), "error": None}
    assert gone["file"] == "gone.log"
    assert gone["causes"] is None
    assert "Cannot read 'gone.log'" in gone["error"]
    assert last == {"file": "b.log", "causes": [], "error": None}


@pytest.mark.parametrize("names", [["a.log", "b.log"], ["*.log"]], ids=["listed", "wildcard"])
def test_each_answer_follows_the_name_of_its_file(logs, capsys, names):
    assert main(["explain", *names]) == 0
    first, second = capsys.readouterr().out.split("==> b.log <==\n")
    assert first.startswith("==> a.log <==\n1. gpu_contention")
    assert second.startswith("No known GPU failure")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name")
def test_the_name_of_a_file_is_printed_as_inert_text(logs, capsys):
    (logs / "\x1b[2J.log").write_text(HEALTHY)
    assert main(["explain", "*.log"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert "\\x1b[2J.log" in out
