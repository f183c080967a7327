"""What a program has printed and written, without what differs between two runs of it alone."""

import re
from typing import NamedTuple

#: One drawing of a bar. How many there are depends on the machine's speed.
_BAR = re.compile(r"\r([^\r\n|]*?) *(\d+)%\|[^\r\n|]*\| (\d+/\d+) \[[^\r\n]*?\] *")
_CURSOR_MOVE = re.compile(r"\x1b\[A")
_OUR_MESSAGE = re.compile(r"^gpusession: .*\n", re.MULTILINE)
_TIMES = re.compile(
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+"  # The logging module's.
    r"|\d+m?s - \d+[mu]?s/step"  # Keras's.
    r"|(runtime|per_second)': '?[\d.e+]+"  # The Trainer's.
)


class Output(NamedTuple):
    lines: list[str]
    finished_bars: set[tuple[str, str]]


def output_of(text, folder):
    text = _CURSOR_MOVE.sub("", text.replace(str(folder), "FOLDER"))
    bars = {(name, count) for name, percent, count in _BAR.findall(text) if percent == "100"}
    text = _OUR_MESSAGE.sub("", _BAR.sub("", text))
    # Where Slurm is installed, Lightning quotes the command line, to which Hydra's options belong.
    text = re.sub(r"(like so: srun) .*", r"\1", text)
    return Output([line for line in _TIMES.sub("TIME", text).splitlines() if line.strip()], bars)


def files_in(folder):
    """The lines of each text file by its name. Of any other file, only that it is there."""
    files = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix not in (".py", ".pyc"):
            is_text = path.suffix in (".csv", ".json", ".log", ".txt", ".yaml")
            lines = output_of(path.read_text(), folder).lines if is_text else None
            files[str(path.relative_to(folder))] = lines
    return files
