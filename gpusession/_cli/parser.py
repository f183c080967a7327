"""A parser that raises its errors, and suggests what was meant."""

import argparse
import difflib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

from ..errors import InvalidRequestError

#: What people bring along from Slurm, pueue and the like.
_SYNONYMS = {
    **dict.fromkeys(["list", "ls", "jobs", "queue"], "history"),
    **dict.fromkeys(["kill", "stop", "rm", "remove"], "cancel"),
    **dict.fromkeys(["hold", "release", "move"], "edit"),
    **dict.fromkeys(["restart", "rerun"], "retry"),
    "add": "submit",
    "--gpus": "--count",
    "--gpu": "--devices",
    "--time": "--max-time",
    "--name": "--label",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, *, examples: Sequence[str] = (), **options: Any) -> None:
        title = "example:" if len(examples) == 1 else "examples:"
        epilog = "\n  ".join([title, *examples]) if examples else None
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(epilog=epilog, formatter_class=formatter, **options)

    @property
    def arguments(self) -> Sequence[argparse.Action]:
        return self._actions

    @property
    def flags(self) -> list[str]:
        return [flag for action in self.arguments for flag in action.option_strings]

    def error(self, message: str) -> NoReturn:
        raise InvalidRequestError(f"{message}.", fix=f"See `{self.prog} --help`.")

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Like `parse_args`, but jobs may also stand between and after the options."""
        parsed, rest = self.parse_known_args(words)
        for word in rest:
            if word.startswith("-"):
                self.refuse_option(word.partition("=")[0], otherwise=f"See `{self.prog} --help`.")
        if rest and hasattr(parsed, "jobs"):
            parsed.jobs = [*parsed.jobs, *rest]
        elif rest:
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return parsed

    def refuse_option(self, option: str, otherwise: str) -> NoReturn:
        advice = suggest(option, self.flags) or otherwise
        raise InvalidRequestError(f"`{self.prog}` has no option {option}.", fix=advice)


def suggest(word: str, known: Collection[str]) -> str | None:
    """Returns a question that names the known word which was most likely meant, if one is close."""
    if _SYNONYMS.get(word) in known:
        return f"Did you mean `{_SYNONYMS[word]}`?"
    # The dashes that all options share would make any two of them look alike.
    by_stem = {other.lstrip("-"): other for other in known if len(other) > 2}
    stem = word.lstrip("-").lower()
    matches = [*difflib.get_close_matches(stem, by_stem, n=1), *_overlapping(stem, by_stem)]
    return f"Did you mean `{by_stem[matches[0]]}`?" if matches else None


def _overlapping(stem: str, known: Iterable[str]) -> list[str]:
    return [other for other in known if stem and (other.startswith(stem) or stem.startswith(other))]
