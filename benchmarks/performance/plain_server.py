"""A MiniGrid server written the plain way: stock `openenv`, stock `minigrid`, nothing tuned.

python plain_server.py --port 8000 --max-sessions 4
"""

import argparse

import gymnasium as gym
import minigrid  # noqa: F401  (registers the levels)
import uvicorn
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

COMMANDS = ["turn left", "turn right", "go forward", "pickup", "drop", "toggle", "done"]
COMPASS = ["east", "south", "west", "north"]


class GridAction(Action):
    command: str


class GridObservation(Observation):
    text: str
    mission: str
    level_name: str
    step_idx: int


def describe(obs: dict) -> str:
    lines = [f"You are facing {COMPASS[obs['direction']]}."]
    for x, column in enumerate(obs["image"].tolist()):
        for y, (kind, color, _) in enumerate(column):
            name = IDX_TO_OBJECT[kind]
            if name not in ("unseen", "empty", "wall"):
                side = "left" if x < 3 else "right"
                lines.append(f"A {IDX_TO_COLOR[color]} {name} is {6 - y} ahead and {abs(x - 3)} to the {side}.")
    return "\n".join(lines)


class GridEnvironment(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, level=None, level_name=None):
        self.level = level or level_name or "GoToRedBall"
        self.env = gym.make(self.level if self.level.endswith("-v0") else f"BabyAI-{self.level}-v0")
        obs, _ = self.env.reset(seed=seed)
        return self.observe(obs, None, False)

    def step(self, action, timeout_s=None):
        obs, reward, terminated, truncated, _ = self.env.step(COMMANDS.index(action.command))
        return self.observe(obs, float(reward), terminated or truncated)

    def observe(self, obs, reward, done):
        return GridObservation(
            text=describe(obs),
            mission=obs["mission"],
            level_name=self.level,
            step_idx=self.env.unwrapped.step_count,
            reward=reward,
            done=done,
        )

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-sessions", type=int, default=256)
    args = parser.parse_args()
    app = create_fastapi_app(GridEnvironment, GridAction, GridObservation, max_concurrent_envs=args.max_sessions)
    uvicorn.run(app, host="127.0.0.1", port=args.port, log_level="warning")
