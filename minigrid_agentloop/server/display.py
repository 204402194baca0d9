"""What a client is shown of a MiniGrid level: words, a map of characters or a picture, of the view or the whole map."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal, get_args

from minigrid.minigrid_env import MiniGridEnv
from PIL import Image

from minigrid_agentloop.config.settings import ViewKind
from minigrid_agentloop.episode.pictures import MAX_SIDE, to_base64, to_png
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server import balrog, levels, text  # noqa: F401  # `levels` registers ours with Gymnasium
from minigrid_agentloop.server.character_map import draw_map
from minigrid_agentloop.server.view import View, look, look_at_everything

VIEWS: tuple[str, ...] = get_args(ViewKind)
TEXT_STYLES = {"default": text.describe, "balrog": balrog.describe}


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


def wording(text_style: str | None, is_balrog: bool, whole_map: bool) -> Callable[[View], str]:
    if text_style not in (None, *TEXT_STYLES):
        raise ConfigError(f"text_style must be one of: {', '.join(TEXT_STYLES)}.")
    if text_style == "balrog" and whole_map:
        raise ConfigError("BALROG has no words for the whole map. Leave text_style out.")
    if is_balrog and not text_style and not whole_map:
        return balrog.describe
    return TEXT_STYLES[text_style or "default"]


def describe(
    env: Any, *, view: Literal["text", "grid"] = "text", whole_map: bool = False, text_style: str | None = None
) -> str:
    """Return the text that a model reads of a Gymnasium MiniGrid environment as it stands now, without the mission.

    It needs no server, and leaves `env` as it is. The options are those of `minigrid.env`.

        env = gymnasium.make("MiniGrid-DoorKey-8x8-v0")
        env.reset(seed=0)
        print(describe(env))
    """
    if not isinstance(getattr(env, "unwrapped", None), MiniGridEnv):
        raise ConfigError(f"describe takes one MiniGrid environment, and got a {type(env).__name__}.")
    if env.unwrapped.agent_pos is None:
        raise ConfigError("This environment has no grid yet. Call its reset first.")
    if view not in ("text", "grid"):
        raise ConfigError("view must be text or grid.")
    bare = copy(env.unwrapped)
    bare.agent_view_size = env.get_wrapper_attr("agent_view_size")  # a ViewSizeWrapper has its own
    display = Display(wording(text_style, isinstance(bare, balrog.BalrogLevel), whole_map), view, whole_map)
    return display.text(bare, look(bare))
