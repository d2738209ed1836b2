"""Makes text that a pod wrote safe to show."""


def printable(text: str) -> str:
    """Removes control characters, so that the text cannot steer the user's terminal."""
    return "".join(letter for letter in text if letter.isprintable() or letter in "\n\t")
