"""Other people's text, made safe to print."""

LONGEST_LABEL = 200


def inert(text: str) -> str:
    """The text with no escape codes, line breaks or direction marks."""
    return "".join(c if c.isprintable() else "?" for c in text[:LONGEST_LABEL])
