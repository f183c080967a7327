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

from .test_explain import CROWDED, HANDLE, HEALTHY


def command(*arguments, stdin=b""):
    line = [sys.executable, "-m", "gpusession", "explain", *map(str, arguments)]
    return subprocess.run(line, input=stdin, capture_output=True, cwd=ROOT)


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
    assert (done.returncode, json.loads(done.stdout)) == (0, {"causes": []})


@pytest.mark.parametrize("name", ["missing.log", "."])
def test_an_unreadable_path_gets_one_line(tmp_path, name):
    done = command(tmp_path / name)
    assert (done.returncode, done.stdout) == (2, b"")
    (line,) = done.stderr.splitlines()
    assert b"Cannot read" in line


def answer(log):
    return [vars(cause) for cause in explain(log)]


@pytest.mark.parametrize(("name", "pack"), [("log.gz", gzip.compress), ("log.bz2", bz2.compress)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_compressed_log_is_read(tmp_path, capsys, name, pack, encoding):
    (tmp_path / name).write_bytes(pack(CROWDED.encode(encoding)))
    assert main(["explain", "--json", str(tmp_path / name)]) == 0
    assert json.loads(capsys.readouterr().out) == {"causes": answer(CROWDED)}


@pytest.mark.parametrize("suffix", [".xz", ".zst", ".zip", ".ZIP", ".tar.xz", ".tgz", ".GZ"])
def test_any_other_archive_is_refused_by_name(tmp_path, capsys, suffix):
    (path := tmp_path / f"log{suffix}").write_bytes(lzma.compress(CROWDED.encode()))
    assert main(["explain", str(path)]) == 2
    out, err = capsys.readouterr()
    assert (out, f"a {path.suffix} archive" in err, "Unpack it" in err) == ("", True, True)


@pytest.mark.parametrize(("name", "mode"), [("logs.tar", "w"), ("logs.tar.gz", "w:gz")])
def test_a_tar_file_is_read_as_one_log(logs, capsys, name, mode):
    with tarfile.open(name, mode) as archive:
        archive.add("a.log")
    assert main(["explain", "--json", name]) == 0
    assert json.loads(capsys.readouterr().out) == {"causes": answer(CROWDED)}


PACKED = gzip.compress(CROWDED.encode())


@pytest.mark.parametrize(
    "content", [PACKED[:60], PACKED[:10] + b"\xff" * 60, b"plain"], ids=["cut", "corrupt", "plain"]
)
def test_a_damaged_archive_is_not_taken_for_a_healthy_log(tmp_path, capsys, content):
    (tmp_path / "log.gz").write_bytes(content)
    assert main(["explain", str(tmp_path / "log.gz")]) == 2
    out, err = capsys.readouterr()
    assert (out, "Cannot read" in err) == ("", True)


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
    assert (gone["file"], gone["causes"]) == ("gone.log", None)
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
    assert ("\x1b" in out, "\\x1b[2J.log" in out) == (False, True)
