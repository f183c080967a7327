"""The command line helps: examples, suggestions, advice in its own terms, and completion."""

import os
import pty
import select
import shlex
import shutil
import subprocess
import sys

import pytest

from gpusession._cli import build_parser, main
from gpusession._cli.examples import EXAMPLES
from testbed.lab import eventually

COMMANDS = build_parser()[1]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_examples_that_are_valid(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = COMMANDS[name].format_help()
    assert max(map(len, text.splitlines())) <= 80
    for example in EXAMPLES[name]:
        assert example in text
        assert example.startswith(f"gpusession {name}")
        COMMANDS[name].parse(shlex.split(example)[2:])


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("stauts", "Did you mean `status`?"),
        ("kill 3", "Did you mean `cancel`?"),
        ("--verison", "Did you mean `--version`?"),
        ("--mem 8G run true", "Put the command before its options."),
        ("submit --memory 8G -- true", "Did you mean `--mem`?"),
        ("run --max_time=1h true", "Did you mean `--max-time`?"),
        ("run --gpus 2 true", "Did you mean `--count`?"),
        ("history --fail", "Did you mean `--failed`?"),
        ("submit jobs.txt", "`gpusession submit --file jobs.txt`"),
        ("run --mem atuo true", "auto, 8G+"),
        ("run --devices= true", "0,1 or GPU-1a2b. Leave it out for any."),
        ("run --model= true", "--model '' is not valid."),
        ("run --count 9 true", "allow more in --devices"),
        ("submit --max-time 1:30 true", "--max-time '1:30' is not a length of time."),
        ("history --since soon", "'2026-12-01 18:30'"),
    ],
)
def test_a_mistake_gets_advice(typed, advice, tmp_path, build):
    lab = build(1)
    (tmp_path / "jobs.txt").write_text("true\n")
    done = lab.command(*typed.split(), cwd=tmp_path)
    assert done.returncode != 0
    assert advice in done.stderr
    assert "None" not in done.stderr


def test_a_machine_with_no_gpu_gets_advice_for_the_command_line(build):
    message = build(1).command("run", "true", CUDA_VISIBLE_DEVICES="").stderr
    assert "To run without one, set GPUSESSION_SIMULATE" in message


class Shell:
    """An interactive shell on a terminal."""

    def __init__(self, argv, folder):
        self._terminal, theirs = pty.openpty()
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "dumb"}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        self._process = subprocess.Popen(argv, env=env, cwd=folder, **streams)
        os.close(theirs)
        self._typed = folder / "typed"

    def send(self, keys):
        os.write(self._terminal, keys.encode())

    def complete(self, keys):
        """Presses Tab and Enter, and returns the arguments that `gpusession` is then given."""
        self._typed.unlink(missing_ok=True)
        self.send(f"gpusession {keys}\t\n")
        return eventually(self._arguments).strip()

    def _arguments(self):
        while select.select([self._terminal], [], [], 0)[0]:
            print(os.read(self._terminal, 4096).decode(errors="replace"), end="")
        return self._typed.exists() and self._typed.read_text()

    def close(self):
        self._process.kill()
        self._process.wait()
        os.close(self._terminal)


SHELLS = [
    (["bash", "--norc", "-i"], ""),
    pytest.param(["zsh", "-f", "-i"], "autoload compinit; compinit -u; ", marks=pytest.mark.slow),
]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a terminal")
@pytest.mark.parametrize(("argv", "setup"), SHELLS, ids=["bash", "zsh"])
def test_tab_completes_in_a_real_shell(argv, setup, tmp_path, capsys):
    if not shutil.which(argv[0]):
        pytest.skip(f"{argv[0]} is not installed")
    assert main(["completion", argv[0]]) == 0
    (tmp_path / "script").write_text(capsys.readouterr().out)
    (tmp_path / "jobs.txt").touch()
    shell = Shell(argv, tmp_path)
    try:
        shell.send(f'{setup}eval "$(cat script)"; gpusession() {{ echo "$*" > typed; }}\n')
        assert shell.complete("hist") == "history"
        assert shell.complete("retry --fai") == "retry --failed"
        assert shell.complete("edit 3 --priority l") == "edit 3 --priority low"
        assert shell.complete("submit --file jo") == "submit --file jobs.txt"
        assert shell.complete("run --mem 8G -- python jo") == "run --mem 8G -- python jobs.txt"
    finally:
        shell.close()
