"""Keeping a secret out of what a peer sends back, which goes on to the console and the logs."""

import html
import re
from functools import cache

# A shorter one may be a placeholder such as "EMPTY" or "key", whose letters are also plain words of a game.
_SHORTEST_IN_CONTENT = 8


def masked(text: str, secret: str | None) -> str:
    """The secret is found as it is, and as JSON, Python, a URL or HTML would escape it."""
    return _spellings(secret).sub("***", text) if secret else text


def masked_content(text: str, secret: str | None) -> str:
    """For an observation or a reply."""
    return masked(text, secret) if secret and len(secret) >= _SHORTEST_IN_CONTENT else text


@cache
def _spellings(secret: str) -> re.Pattern[str]:
    pattern = ""
    for character in secret:
        code = ord(character)
        backslashes = "" if character.isalnum() else r"\\{0,7}"
        escapes = rf"(?i:%(?:25)?{code:02x}|\\{{1,4}}(?:u00|x){code:02x}|&#0*{code};|&#x0*{code:x};)"
        pattern += f"(?:{backslashes}{re.escape(character)}|{re.escape(html.escape(character))}|{escapes})"
    return re.compile(pattern)
