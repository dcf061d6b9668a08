"""Keeps other people's text from acting on the terminal."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, other than newlines and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
