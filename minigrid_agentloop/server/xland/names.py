"""A level's name says its benchmark, rooms and size: XLand-small-1m-R1-9x9."""

import re
from typing import NamedTuple

from minigrid_agentloop.errors import ConfigError, one_line

BUILT_IN = "builtin"
FILE = "file"
_BENCHMARKS = (BUILT_IN, FILE, "trivial-21k", "small-1m", "medium-1m", "medium-3m", "high-1m", "high-3m")
# The shapes that xminigrid registers.
_SIZES = {1: (9, 11, 13, 15, 17), 2: (9, 11, 13, 15, 17), 4: (9, 11, 13, 15, 17), 6: (13, 17, 19), 9: (16, 19, 25)}
_SHAPES = "; ".join(f"R{rooms} with {', '.join(map(str, sizes))}" for rooms, sizes in _SIZES.items())
XLAND_NAMES = (
    f"Write one like XLand-small-1m-R1-9x9. The benchmarks are {', '.join(_BENCHMARKS)}; "
    f"the rooms and sizes are {_SHAPES}."
)
_NAME = re.compile(r"xland(?:-minigrid)?(?:-(?!r\d)(.+?))?(?:-r(\d)-(\d\d?)x\3)?")


class XLandLevel(NamedTuple):
    benchmark: str
    rooms: int
    size: int

    def __str__(self) -> str:
        return f"XLand-{self.benchmark}-R{self.rooms}-{self.size}x{self.size}"


def xland_level(spelling: str) -> XLandLevel | None:
    """Return nothing for a level of another family."""
    folded = spelling.strip().casefold()
    if not folded.startswith("xland"):
        return None
    match = _NAME.fullmatch(folded[:100])
    level = match and XLandLevel(match[1] or BUILT_IN, int(match[2] or 1), int(match[3] or 9))
    if not level or level.benchmark not in _BENCHMARKS or level.size not in _SIZES.get(level.rooms, ()):
        raise ConfigError(f"There is no level {one_line(spelling, 100)!r}. {XLAND_NAMES}")
    return level
