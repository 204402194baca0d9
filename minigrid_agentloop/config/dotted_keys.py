"""Between nested dictionaries and dotted keys, such as `env.url`."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested dictionaries under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(values: Mapping[str, Any], into: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`."""
    for key, value in values.items():
        *parents, leaf = key.split(".")
        section = into
        for parent in parents:
            section = section.setdefault(parent, {})
        section[leaf] = value
    return into


def matches(key: str, patterns: str) -> bool:
    """`patterns` are a shell's, with white space between them."""
    return bool(_any_of(patterns).match(key))


@cache
def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))
