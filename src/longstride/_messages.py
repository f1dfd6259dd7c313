"""The wording shared by errors about names."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """Say that `name` is no valid `kind`, with the nearest valid name and, if few, all of them."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    message = f"Unknown {kind} {name!r}."
    for nearest in get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5):
        message += f" Did you mean {by_lowercase[nearest]!r}?"
    if 0 < len(by_lowercase) <= 24:
        message += f" Choose from: {', '.join(by_lowercase.values())}."
    return message
