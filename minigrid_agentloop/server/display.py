"""What a client is shown of a MiniGrid level: words, a map of characters or a picture, of the view or the whole map."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from minigrid.minigrid_env import MiniGridEnv
from PIL import Image

from minigrid_agentloop.config.settings import ViewKind
from minigrid_agentloop.episode.pictures import MAX_SIDE, to_base64, to_png
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server.character_map import draw_map
from minigrid_agentloop.server.view import View, look_at_everything

VIEWS: tuple[str, ...] = get_args(ViewKind)


@dataclass(frozen=True)
class Display:
    describe: Callable[[View], str]
    kind: str = "text"
    whole_map: bool = False
    tile_size: int = 32

    @property
    def is_plain(self) -> bool:
        return self.kind == "text" and not self.whole_map

    def check_size(self, env: MiniGridEnv) -> None:
        cells = max(env.width, env.height) if self.whole_map else env.agent_view_size
        if "image" in self.kind and cells * self.tile_size > MAX_SIDE:
            raise ConfigError(
                f"The picture would be {cells * self.tile_size} pixels a side, and {MAX_SIDE} is the most. "
                f"Set tile_size to {MAX_SIDE // cells // 2 * 2} or less."
            )

    def text(self, env: MiniGridEnv, view: View) -> str:
        if self.kind == "grid":
            return draw_map(env, view, self.whole_map)
        if self.kind == "image":  # a picture of the whole map does not show what is carried
            return f"Carrying {view.carried}." if self.whole_map and view.carried else ""
        return self.describe(look_at_everything(env, view) if self.whole_map else view)

    def image(self, env: MiniGridEnv) -> str | None:
        if "image" not in self.kind:
            return None
        pixels = env.get_frame(highlight=False, tile_size=self.tile_size, agent_pov=not self.whole_map)
        return to_base64(to_png(Image.fromarray(pixels)))
