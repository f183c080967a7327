"""Choosing GPUs by a part of their name."""

import re
from collections.abc import Iterable, Sequence

from ..errors import InvalidRequestError

_WORD = r"[a-z]+|[0-9]+"


def parse_models(model: object) -> tuple[str, ...]:
    """Check the ``model`` argument, and return its names in order of preference."""
    if model is None:
        return ()
    names = model.split(",") if isinstance(model, str) else model
    names = list(names) if isinstance(names, Iterable) else []
    if not names or not all(isinstance(n, str) and re.search(_WORD, n.lower()) for n in names):
        raise InvalidRequestError(
            f"model={model!r} is not valid.",
            fix="Give a part of a GPU's name as text, such as 'A100', or a list of several.",
        )
    return tuple(name.strip() for name in names)


def preference(name: str, models: Sequence[str]) -> int | None:
    """Return the place of the first of *models* that matches a GPU's name, or None."""
    return next((n for n, model in enumerate(models) if _matches(name, model)), None)


def _matches(name: str, model: str) -> bool:
    """Whether *model* is a part of *name*.

    Case and spacing do not matter, but a number is never cut: an A100 is no A10.
    """
    words = (
        rf"(?<![0-9]){word}(?![0-9])" if word.isdigit() else word
        for word in re.findall(_WORD, model.lower())
    )
    return re.search(r"[\W_]*".join(words), name.lower()) is not None
