"""A turn as a person sees it: the grid beside the text, in a terminal or in a GIF."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import replacing
from minigrid_agentloop.server.frames import Frame, cells_of, named, picture_of

MAX_GIF_FRAMES = 600
_SYMBOLS = {"wall": "##", "ball": "()", "box": "[]", "key": "o-", "goal": "GG", "lava": "~~", "floor": "__"}
_DOORS = ("/ ", "||", "|L")  # open, closed, locked
_INK = {"grey": "grey62", "purple": "magenta"}
_GRID_PIXELS = 320
_TEXT_PIXELS = 400
_MARGIN = 16
_PICTURE_COLUMNS = 42  # in a terminal: six for each cell of the usual view


@dataclass
class Screen:
    frame: Frame | None
    mission: str
    text: str
    reply: str = ""
    picture: bytes | None = None  # the PNG that the policy was shown


def printable(text: str) -> Text:
    """No markup and no escape codes, whoever wrote it."""
    return Text("\n".join(one_line(line, 10_000) for line in text.splitlines()))


def show(console: Console, screen: Screen) -> None:
    table = Table.grid(padding=(0, 3))
    table.add_column(no_wrap=True)
    seen = [printable(screen.text)]
    if screen.picture:
        seen.append(_half_blocks(screen.picture))
    table.add_row(_grid(screen.frame) if screen.frame else "", Group(*seen))
    console.print(table)


def save_gif(path: Path, screens: list[Screen]) -> None:
    if len(screens) > MAX_GIF_FRAMES:
        raise ConfigError(f"A GIF holds at most {MAX_GIF_FRAMES} turns. Lower minigrid.episode.max_turns.")
    has_pictures = any(screen.picture for screen in screens)
    images = [_image(screen, has_pictures) for screen in screens]
    durations = [700] * (len(images) - 1) + [2000]
    with replacing(path) as scratch:
        images[0].save(scratch, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)


def _grid(frame: Frame) -> Text:
    text = Text()
    (agent_x, agent_y, direction) = frame["agent"]
    for y, row in enumerate(cells_of(frame)):
        for x, (kind, color, state, seen) in enumerate(row):
            name, color_name = named(kind, color)
            ink = _INK.get(color_name, color_name)
            symbol = _DOORS[state] if name == "door" else _SYMBOLS.get(name, ". " if seen else "  ")
            if (x, y) == (agent_x, agent_y):
                symbol = ">v<^"[direction] * 2
                ink = "bold white"
            elif name == "empty":
                ink = "grey62"
            text.append(symbol, f"{ink} on {'grey23' if seen else 'black'}")
        text.append("\n")
    return text


def _half_blocks(png: bytes) -> Text:
    """Each character is two pixels, one above the other."""
    picture = open_picture(png)
    lines = max(1, round(_PICTURE_COLUMNS * picture.height / picture.width / 2))
    pixels = np.asarray(picture.resize((_PICTURE_COLUMNS, 2 * lines), Image.Resampling.BOX))
    text = Text(no_wrap=True)
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=True):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            text.append("\N{UPPER HALF BLOCK}", f"#{upper.tobytes().hex()} on #{lower.tobytes().hex()}")
        text.append("\n")
    return text


def _image(screen: Screen, has_pictures: bool) -> Image.Image:
    """The grid, the text and the policy's picture stand side by side."""
    left = _GRID_PIXELS + 2 * _MARGIN
    right = left + _TEXT_PIXELS + _MARGIN
    width = right + _GRID_PIXELS + _MARGIN if has_pictures else right
    image = Image.new("RGB", (width, _GRID_PIXELS + 2 * _MARGIN), "#161b22")
    if screen.frame:
        longest_side = max(cells_of(screen.frame).shape[:2])
        image.paste(picture_of(screen.frame, _GRID_PIXELS // longest_side), (_MARGIN, _MARGIN))
    if screen.picture:
        image.paste(ImageOps.contain(open_picture(screen.picture), (_GRID_PIXELS, _GRID_PIXELS)), (right, _MARGIN))
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(15)
    heading = f"Mission: {screen.mission}\n" if screen.mission else ""  # on each, since a GIF is joined at any point
    draw.text((left, _MARGIN), _wrapped(heading + screen.text.removeprefix(heading), 12), "#e6edf3", font, spacing=6)
    draw.text((left, _GRID_PIXELS - 3 * _MARGIN), _wrapped(screen.reply, 3), "#7ee787", font, spacing=6)
    return image


def _wrapped(text: str, most_lines: int) -> str:
    lines = [piece for line in text.splitlines() for piece in textwrap.wrap(one_line(line, 1000), 54)]
    return "\n".join(lines if len(lines) <= most_lines else [*lines[: most_lines - 2], "...", lines[-1]])
