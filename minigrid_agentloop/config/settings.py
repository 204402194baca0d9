"""The `minigrid` section of the config. A new setting is a field here, and Hydra gets its default from that.

It counts for the identity of every result, unless its roles or its section's say otherwise.
"""

import re
from collections.abc import Mapping
from os.path import expanduser
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from minigrid_agentloop.config.conflicts import refuse_conflicts
from minigrid_agentloop.config.declaration import Role, Section, only_for
from minigrid_agentloop.config.dotted_keys import flatten, nest
from minigrid_agentloop.errors import ConfigError

MAX_TASKS = 1_000_000
MAX_ACTIONS = 64
IMITATION_METHODS = ("shortcut", "frontier", "hindsight", "teacher")
Share = Annotated[float, Field(ge=0, le=1)]
TaskCount = Annotated[int, Field(ge=1, le=MAX_TASKS)]
Names = Annotated[list[str], BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)]
Folders = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Pair = Annotated[str, Field(pattern="^(red|green|blue|purple|yellow|grey) (ball|box|key|door)$")]
ViewKind = Literal["text", "grid", "image", "text+image"]

# Roles that often go together.
_WITH_WEIGHTS = Role.INHERITED | Role.EXPORTED
_WIRE = _WITH_WEIGHTS | Role.WARM_START | Role.FROM_DEMOS
_WORDING = _WITH_WEIGHTS | Role.WARM_START | Role.WORDING
_MEMORY = _WITH_WEIGHTS | Role.PLAYER
_TRAINER = only_for("train") | Role.OUR_TRAINER
_LOCAL = Role.PRIVATE | Role.VERBATIM


class EnvSettings(Section):
    """The server, and how a level is asked of it."""

    url: Annotated[str | None, _LOCAL | Role.HARMLESS] = None
    """The address of an OpenEnv server or a Space. With null, the bundled server is started."""
    token_env: Annotated[str | None, Role.PRIVATE | Role.HARMLESS] = None
    """The name of the environment variable that holds the server's bearer token."""
    max_steps: Annotated[PositiveInt | None, _WIRE] = None
    """Replaces the level's step cap, and so changes the level's reward."""
    actions: Annotated[Literal["primitive", "skills"], _WIRE] = "primitive"
    """With `primitive` a reply is a move. With `skills` it is a goal, such as `pick up red key`."""
    text_style: Annotated[Literal["default", "balrog"] | None, _WIRE] = None
    """How the view is worded: `default` or `balrog`. With null, the BALROG levels use `balrog`."""
    view: Annotated[ViewKind, _WIRE | Role.WORDING] = "text"
    """What the model is shown: `text`, a `grid` of characters, an `image`, or `text+image`."""
    whole_map: Annotated[bool, _WIRE | Role.WORDING] = False
    """Show the whole map, and not only what the agent can see."""
    tile_size: Annotated[int, Field(ge=4, le=64, multiple_of=2), _WORDING] = 32
    """The pixels along one cell of a picture."""
    blank_pictures: Annotated[bool, _WITH_WEIGHTS | Role.WARM_START | Role.PLAYER] = False
    """Replace each picture by a black one, to measure what the pictures are worth."""
    xland_file: Annotated[str | None, _LOCAL | Role.PATH] = None
    """The bundled server's benchmark for `XLand-file` levels. It is a pickle, so give only one that you trust."""
    level_kwargs: Annotated[dict[str, Any], _WIRE] = {}
    """Arguments of each level's constructor, such as `room_size` or `num_dists`."""
    levels_file: Annotated[Annotated[str, AfterValidator(expanduser)] | None, _LOCAL | Role.PATH] = None
    """A Python file that registers more levels for the bundled server."""
    reset_args: Annotated[dict[str, Any], _WIRE] = {}
    """Further arguments that are sent with every reset."""
    seed_arg: Annotated[str | None, _WIRE] = "seed"
    """The reset argument that carries the seed. With null, none is sent."""
    level_args: Annotated[Names, _WIRE] = ["level", "level_name"]
    """The reset arguments that carry the level. With `[]`, none is sent."""
    level_template: Annotated[str, _WIRE] = "{level}"
    """How the server spells a level, such as `BabyAI-{level}-v0`."""
    action_field: Annotated[str | None, _WIRE] = None
    """The action's field for the command. With null, it is found in the server's schema."""
    text_field: Annotated[str | Annotated[list[str], Field(min_length=1)] | None, _WIRE | Role.WORDING] = None
    """The observation's field for the text, or a list of them. With null, it is found in the server's schema."""
    mission_field: Annotated[str | None, _WIRE] = "mission"
    """The observation's field for the mission, if it has one."""
    cumulative_text: Annotated[bool, _WIRE | Role.WORDING] = False
    """Set it for a server that repeats all earlier text. The model is then shown only what is new."""
    allow_ignored: Annotated[list[Literal["seed", "level"]], _WIRE | Role.HARMLESS] = []
    """Accept a server that ignores the `seed`, the `level` or both."""
    call_timeout: Annotated[PositiveFloat, _WIRE | Role.HARMLESS] = 60
    """Seconds to wait for one answer."""
    outage_timeout: Annotated[PositiveFloat, _WIRE | Role.HARMLESS] = 300
    """Seconds without a connection after which the run stops."""
    queue_timeout: Annotated[PositiveFloat, _WIRE | Role.HARMLESS] = 3600
    """Seconds without a free session after which the run stops."""

    @property
    def has_pictures(self) -> bool:
        return "image" in self.view


class EpisodeSettings(Section):
    """When an episode ends, and what counts as a success."""

    max_turns: Annotated[PositiveInt | None, _WITH_WEIGHTS | Role.FROM_DEMOS] = None
    """The most replies in an episode. With null, it is the level's step cap, or 256 where the server states none."""
    train_max_turns: Annotated[PositiveInt | None, _WITH_WEIGHTS | Role.FROM_DEMOS | Role.NOT_EVAL] = None
    """A cap for training episodes alone."""
    on_unreadable: Annotated[Literal["tell", "forward"], _WITH_WEIGHTS | Role.FROM_DEMOS | Role.WORDING] = "tell"
    """After an invalid action, `tell` loses the turn and `forward` goes forward. The model is told either way."""
    success_above: Annotated[float, _WITH_WEIGHTS | Role.FROM_DEMOS] = 0.0
    """A success must end with a reward above this. At 0, a server that says whether the goal was reached decides."""
    timeout: Annotated[PositiveFloat, _WITH_WEIGHTS | Role.FROM_DEMOS | Role.HARMLESS] = 3600
    """Seconds for one episode, counted from its first observation."""


class PromptSettings(Section):
    """What the model is told, and how it is asked to reply."""

    format: Annotated[Literal["action", "thought", "tool"], _WORDING | Role.FROM_DEMOS] = "action"
    """`action` asks for the action alone, `thought` for a `Thought:` line before it, and `tool` for a tool call."""
    max_actions: Annotated[int, Field(ge=1, le=MAX_ACTIONS), _WORDING | Role.FROM_DEMOS] = 1
    """The most actions in one reply. With a `parser`, the default of 1 plays all the moves that it gives, up to 64."""
    constrained: Annotated[bool, _WITH_WEIGHTS | Role.WORDING | Role.OUR_TRAINER] = False
    """Limit sampling to the legal actions, and log their probabilities."""
    max_reply_tokens: Annotated[PositiveInt | None, _WORDING] = None
    """With null, a reply may take 8 tokens, plus 8 an action, 48 a tool call, 192 a thought and 1,024 for thinking."""
    instructions: Annotated[str | None, _WORDING] = None
    """Replaces the system message. `{actions}`, `{rules}` and `{reply_format}` in it are filled in."""
    instructions_file: Annotated[str | None, _LOCAL | Role.INDIRECT] = None
    """The same from a file of up to 64 KiB. It wins over `instructions`, and a run stores its text there."""
    level_rules: Annotated[bool, _WORDING | Role.FROM_DEMOS] = True
    """Tell each level's own rules, and offer only its actions. It is false for what was stored before this key."""
    thinking: Annotated[bool, _WORDING | Role.FROM_DEMOS] = False
    """Turns on the chat template's thinking. A template that thinks unasked gets room for that without it."""
    template_kwargs: Annotated[dict[str, Any], _WORDING] = {}
    """Further arguments of the chat template."""
    action_pattern: Annotated[re.Pattern[str] | None, _WORDING] = None
    """For another game: a regular expression whose match, as written or else in lower case, is the action."""
    example_actions: Annotated[list[str], _WORDING | Role.FROM_DEMOS] = []
    """For another game or a `parser`: replies that the checks, random play and the tiny model may try."""
    observation: Annotated[str | None, _WORDING | Role.FROM_DEMOS | Role.CODE | Role.VERBATIM] = None
    """`FILE:NAME` of a function from an `Observation` to the text that the model reads."""
    parser: Annotated[str | None, _WORDING | Role.FROM_DEMOS | Role.CODE | Role.VERBATIM] = None
    """`FILE:NAME` of a function from a reply's text to a list of commands. An empty list is an invalid action."""

    @property
    def reply_budget(self) -> int:
        if self.max_reply_tokens:
            return self.max_reply_tokens
        around_the_action = {"action": 0, "thought": 192, "tool": 48}[self.format]
        return 8 + 8 * self.max_actions + around_the_action + self.thinking_budget

    @property
    def example_commands(self) -> list[str]:
        """With a parser, the examples are replies, which no server takes."""
        return [] if self.parser else self.example_actions

    @property
    def thinking_budget(self) -> int:
        return 1024 if self.thinking else 0

    @model_validator(mode="after")
    def _own_actions_need_own_instructions(self) -> Self:
        has_instructions = self.instructions is not None or self.instructions_file is not None
        if self.action_pattern and not (has_instructions and self.example_actions):
            raise ValueError("action_pattern needs instructions and example_actions too: the built-in are MiniGrid's.")
        return self


class ContextSettings(Section):
    """How much of an episode the model sees. At any limit a new sequence begins."""

    max_tokens: Annotated[PositiveInt, _WORDING] = 4096
    """The most tokens in a sequence, prompt and replies together."""
    max_turns: Annotated[PositiveInt | None, _WORDING] = None
    """The most replies in a sequence. With null, it takes as many as fit."""
    keep_turns: Annotated[NonNegativeInt, _WORDING] = 4
    """The earlier turns that a new sequence starts with, as far as they fit."""
    max_prompt_tokens: Annotated[PositiveInt | None, _WORDING] = None
    """The most tokens before a sequence's first reply. A smaller `data.max_prompt_length` takes its place."""
    max_response_tokens: Annotated[PositiveInt | None, _WORDING] = None
    """The most tokens from there on, observations too. A smaller `data.max_response_length` takes its place."""


class RewardSettings(Section):
    """An episode's reward is a weighted sum of parts."""

    weights: Annotated[dict[str, float], Role.INHERITED] = {
        "success": 1.0,
        "level": 0.2,
        "format": 0.1,
        "wasted": 0.0,
    }
    """The weight of each part."""
    functions: Annotated[dict[str, str], Role.INHERITED | Role.CODE] = {}
    """Parts of your own, each a name and `FILE:NAME`: from an episode to a number, or to one for each turn."""


class CreditSettings(Section):
    """Advantages for single turns."""

    function: Annotated[str | None, Role.CODE | Role.VERBATIM] = None
    """`FILE:NAME` of a function from a step's groups to an advantage for each turn. With null, it is GRPO or GiGPO."""
    step_weight: Annotated[float, Field(ge=0)] = 0.0
    """At 0 this is GRPO. Above, it is GiGPO, which adds how a turn did against others from the same state. Try 1."""
    discount: Share = 0.95
    """The discount for each turn between a move and a reward, for GiGPO and for PPO."""
    lam: Share = 0.95
    """For PPO: GAE's lambda between turns. Within a reply, `algorithm.gamma` and `algorithm.lam` hold."""


class ImitationSettings(Section):
    """Episodes that a step imitates, beside what it learns from rewards."""

    functions: Annotated[dict[str, str], Role.CODE] = {}
    """Each a name and `FILE:NAME`: from a step's groups to a list of episodes."""
    weights: dict[str, Annotated[float, Field(ge=0)]] = dict.fromkeys(IMITATION_METHODS, 0.0)
    """For each method or function, the weight in the loss of the mean cross-entropy of its episodes' replies."""
    replay_steps: PositiveInt = 10
    """An episode is imitated in this many steps, from the one that found it on."""
    max_turns: Annotated[int, Field(ge=1, le=100_000)] = 500
    """A function's episodes are kept and imitated, the newest first, until they have this many turns."""

    @property
    def active(self) -> dict[str, str]:
        """`FILE:NAME` of each function that has a weight above 0, by its name."""
        built_in = {name: f"minigrid_agentloop.rl.{name}:{name}" for name in IMITATION_METHODS}
        return {name: path for name, path in (built_in | self.functions).items() if self.weights.get(name)}

    @model_validator(mode="after")
    def _each_function_has_a_weight(self) -> Self:
        without_weight = sorted(self.functions.keys() - self.weights.keys())
        if without_weight:
            raise ValueError(f"a function has no weight. Add +minigrid.imitation.weights.{without_weight[0]}=1.0.")
        without_function = sorted(self.weights.keys() - self.functions.keys() - {*IMITATION_METHODS})
        if without_function:
            raise ValueError(f"a weight weighs nothing. Add +minigrid.imitation.functions.{without_function[0]}=...")
        return self


class CurriculumSettings(Section):
    """Which levels a step plays."""

    kind: Literal["mix", "stages", "adaptive"] = "mix"
    """`mix` keeps fixed shares, `stages` goes through levels in order, and `adaptive` favours those half learned."""
    weights: dict[str, PositiveFloat] = {}
    """A level's weight, where it is not 1."""
    stages: list[Annotated[Names, Field(min_length=1)]] | None = None
    """The levels of each stage, such as `[[GoToObj,GoToLocal],[PickupLoc]]`. With null, each level is a stage."""
    stage_success: Share | None = 0.7
    """A stage ends when each of its levels has this success rate over a full window."""
    stage_steps: PositiveInt | None = None
    """A stage also ends after this many steps."""
    replay: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """With `stages`, the share of tasks that come from earlier stages."""
    probe: Share = 0.2
    """With `adaptive`, the share of tasks that is spread over all levels regardless."""
    window: Annotated[int, Field(ge=1, le=10_000)] = 32
    """A level is judged by this many of its last training groups."""
    first_max_turns: PositiveInt | None = None
    """The turn cap of training starts here, and grows to `episode.train_max_turns`."""
    turn_cap_steps: PositiveInt = 50
    """The steps that the turn cap takes to grow."""


class MemorySettings(Section):
    """A notebook that the model reads before an episode and rewrites after it."""

    mode: Annotated[Literal["none", "shared", "branch"], _MEMORY | Role.OUR_TRAINER] = "none"
    """Choose it with `memory=none`, `memory=shared` or `memory=branch`."""
    dir: Annotated[str | None, _LOCAL | Role.PATH | only_for("train")] = None
    """The notebooks' folder. With null, it is `memory/` in `out_dir`."""
    max_lines: Annotated[int, Field(ge=1, le=1000), _MEMORY] = 20
    """The most lines in a notebook."""
    max_tokens: Annotated[PositiveInt, _MEMORY] = 256
    """The most tokens in a notebook."""
    request: Annotated[str, _MEMORY] = (
        "Rewrite your notebook for next time, in at most {max_lines} lines of markdown. Keep what will help, and add "
        "what you have learned. Reply with the notebook alone."
    )
    """The message that asks for a rewrite."""
    train_last_rewrite: Annotated[bool, _WITH_WEIGHTS | only_for("train")] = False
    """Also train on the rewrite that follows the last reward, although it cannot have earned that reward."""
    blank: Annotated[bool, only_for("eval") | Role.PLAYER] = False
    """For `eval`: play with an empty notebook, and carry nothing between attempts."""


class AttemptSettings(Section):
    """Several attempts at one task, which together are one sample of a group."""

    count: Annotated[int, Field(ge=1, le=100), _WITH_WEIGHTS | Role.OUR_TRAINER] = 1
    """The number of attempts."""
    until_success: Annotated[bool, _WITH_WEIGHTS] = False
    """Stop at the first success."""
    new_layout: Annotated[bool, _WITH_WEIGHTS] = False
    """Give each attempt another layout under the same rules."""
    carry: Annotated[Literal["transcript", "notebook", "both"], _MEMORY] = "transcript"
    """What a later attempt gets of the earlier ones: the `transcript`, a `notebook` or `both`."""
    discount: Annotated[Share, _WITH_WEIGHTS | only_for("train")] = 0.6
    """An attempt is also credited with the rewards of later ones, discounted by this for each."""


class TaskSettings(Section):
    """The tasks of each level. A task is a level and a seed, and is one row of a parquet file."""

    train: Annotated[TaskCount, Role.INHERITED | only_for("train")] = 4096
    """The number of training tasks."""
    val: Annotated[TaskCount, Role.INHERITED | Role.FROM_DEMOS | only_for("train")] = 200
    """The number of held-out tasks."""


class MissionSettings(Section):
    """A split by mission, to test on things that training never asks for."""

    held_out: Annotated[list[Pair], _WIRE | Role.OUR_TRAINER] = []
    """Pairs of a colour and a thing, such as `[red box,green key]`, which no training mission names."""
    play: Annotated[Literal["unseen", "seen"], _WITH_WEIGHTS | Role.OUR_TRAINER | Role.NOT_SFT] = "unseen"
    """Which missions validation and `eval` play: the `unseen`, which name such a pair, or the `seen`."""

    def is_held_out(self, mission: str) -> bool:
        return any(pair in mission for pair in self.held_out)

    def admits(self, mission: str, split: str) -> bool:
        return not self.held_out or self.is_held_out(mission) == (split != "train" and self.play == "unseen")


class LogSettings(Section):
    """What is logged and shown."""

    train_share: Annotated[Share, Role.OUR_TRAINER] = 0.1
    """The share of training groups that go to `episodes.jsonl`. Validation episodes and errors always do."""
    tokens_every: Annotated[NonNegativeInt, Role.OUR_TRAINER] = 10
    """Steps between the training groups that go to `groups.jsonl` with their tokens and advantages. At 0, none do."""
    verbose: bool = False
    """Also show the output of verl and vLLM, which goes to `train.log`."""


class EvalSettings(Section):
    """Who plays in `eval`, `play` and `demos`."""

    policy: Annotated[Literal["auto", "bot", "random", "hf", "vllm", "openai"], Role.PLAYER] = "auto"
    """`bot`, `random`, `hf`, `vllm` or `openai`. `auto` is `vllm` where it and a GPU are present, and else `hf`."""
    model: Annotated[str | None, Role.VERBATIM | Role.INDIRECT] = None
    """A model's name or folder, or the `out_dir` of `train` or `sft`."""
    adapter: Annotated[str | None, Role.VERBATIM | Role.INDIRECT] = None
    """The folder of a PEFT adapter to put on the model."""
    step: Annotated[NonNegativeInt | Literal["best"] | None, Role.INDIRECT] = None
    """Which checkpoint plays: the last with null, the `best` by validation, or with 0 the run's starting model."""
    episodes: Annotated[TaskCount | None, Role.HARMLESS] = None
    """Tasks for each level. With null, it is `rows.val`."""
    samples: Annotated[int, Field(ge=1, le=1024), Role.HARMLESS] = 1
    """For `eval`: how often each task is played. Above 1, the summary has pass@k."""
    split: Annotated[Literal["val", "test"], only_for("eval")] = "val"
    """For `eval`: `val` plays the seeds that training validates on, and `test` seeds that nothing else plays."""
    temperature: Annotated[float, Field(ge=0), Role.WORDING] = 0.0
    """The sampling temperature. At 0, the model is greedy."""
    concurrency: Annotated[int, Field(ge=1, le=4096), Role.HARMLESS] = 64
    """Episodes that are played at once. With vLLM, there are no more than its cache holds."""
    name: Annotated[str | None, Role.VERBATIM | Role.HARMLESS] = None
    """The player's name in tables and the report. With null, it follows from the policy."""
    kind: Annotated[Literal["base", "SFT", "RL", "SFT+RL", "API"] | None, Role.HARMLESS] = None
    """The leaderboard's label: `base`, `SFT`, `RL`, `SFT+RL` or `API`. With null, it follows from the policy."""
    compare_memory: Annotated[bool, Role.HARMLESS] = False
    """Also play the same seeds with `memory.blank`, and print the difference."""
    trust_remote_code: Annotated[bool, Role.HARMLESS] = False
    """Run the code that comes with a model, and the functions that a run or an export names. All commands read it."""
    vllm_args: Annotated[dict[str, Any], Role.PLAYER] = {}
    """Further arguments of vLLM's engine."""
    base_url: Annotated[str | None, _LOCAL | Role.PLAYER] = None
    """An endpoint's address, such as `http://localhost:8000/v1`."""
    api_model: Annotated[str | None, Role.PLAYER] = None
    """The endpoint's name for the model. With null, it is the value of `model`."""
    api_key_env: Annotated[str, Role.PRIVATE | Role.HARMLESS] = "OPENAI_API_KEY"
    """The name of the environment variable that holds the endpoint's key, if it needs one."""
    request_args: Annotated[dict[str, Any], Role.PLAYER] = {}
    """Fields that are added to each request's body. A null takes a field out."""
    request_timeout: Annotated[PositiveFloat, Role.HARMLESS] = 120
    """Seconds to wait for one answer of the endpoint."""
    retries: Annotated[NonNegativeInt, Role.HARMLESS] = 6
    """Further tries after a 408, 409, 429 or 5xx, a timeout or a broken connection."""


class PlaySettings(Section):
    """For `play`."""

    seed: NonNegativeInt | None = None
    """The task's seed. With null, it is that of the first held-out task or, with `log`, any."""
    log: Annotated[str | None, Role.VERBATIM] = None
    """An `episodes.jsonl` or its folder. Its last episode of the given level and seed is shown."""
    gif: Annotated[str | None, Role.VERBATIM] = None
    """A file to save the episode in."""


class DemoSettings(Section):
    """For `demos`. The bot plays, unless `eval` names another policy."""

    episodes: Annotated[TaskCount, Role.HARMLESS] = 1000
    """Training seeds for each level."""
    episodes_of: Annotated[dict[str, TaskCount], Role.HARMLESS] = {}
    """A level's seeds, where they differ from `episodes`."""
    best_of: Annotated[int, Field(ge=1, le=1024)] = 1
    """Tries at each seed, of which the best is kept."""
    noise: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the bot's turns that are a random move. Those are not trained on."""
    only_successes: bool = True
    """Drop the episodes that fail."""
    min_reward: float | None = None
    """Drop the episodes with a lower reward."""
    max_turns: PositiveInt | None = None
    """Drop the episodes with more turns."""
    source: Annotated[str | None, Role.VERBATIM] = None
    """An `episodes.jsonl` or its folder, which is filtered instead of playing."""
    chat: Annotated[Literal["messages", "prompt_completion"] | None, Role.HARMLESS] = None
    """Also write `chat.jsonl` for other trainers, as `messages` or as `prompt_completion`."""


class SftSettings(Section):
    """For `sft`. The model and the devices are the recipe's."""

    demos: Annotated[Folders, Role.VERBATIM] = []
    """The `out_dir` of `demos`, or a list of them."""
    epochs: Annotated[float, Field(gt=0, le=1000)] = 1.0
    """Passes over the demonstrations."""
    batch_size: PositiveInt = 32
    """Sequences in one update."""
    micro_batch_size: Annotated[PositiveInt | None, Role.HARMLESS] = None
    """Sequences of like length in one pass, which spares padding on a CPU. With null, as many tokens as fit."""
    lr: PositiveFloat = 2e-4
    """The learning rate. After a short warm-up it falls along a cosine."""
    lora_rank: NonNegativeInt | None = None
    """With null, it is `actor_rollout_ref.model.lora_rank`. At 0, all weights are trained."""
    save_freq: Annotated[PositiveInt, Role.HARMLESS] = 200
    """Steps between checkpoints."""
    verl_overrides: list[str] = []
    """Overrides of verl's SFT config, such as `["optim.weight_decay=0.1"]`."""


class ExportSettings(Section):
    """For `export`."""

    run: Annotated[str | None, Role.VERBATIM] = None
    """The `out_dir` of `train` or `sft`."""
    step: PositiveInt | Literal["best"] | None = None
    """The checkpoint's step, or `best` for the one with the best validation. With null, it is the last."""
    format: Literal["merged", "adapter"] = "merged"
    """`merged` is a whole model, and `adapter` the PEFT adapter of a LoRA run."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type of a merged model. In 16 bits a small update can be rounded away."""


class TinySettings(Section):
    """The model that is made on the spot when the model's path is `tiny`."""

    width: Annotated[int, Field(ge=32, le=1024, multiple_of=32)] = 64
    """Its hidden size."""
    layers: Annotated[int, Field(ge=1, le=24)] = 2
    """Its number of layers."""
    architecture: Literal["llama", "qwen3", "qwen3_vl", "qwen2_5_vl"] = "llama"
    """`llama`, `qwen3`, `qwen3_vl` or `qwen2_5_vl`. Unless it is given, a view with pictures chooses `qwen3_vl`."""

    @property
    def sees(self) -> bool:
        return self.architecture.endswith("_vl")


class Settings(Section):
    """The run as a whole."""

    levels: Annotated[
        Names, Field(min_length=1), only_for("train", "sft") | _WITH_WEIGHTS | Role.WARM_START | Role.VERBATIM
    ] = ["GoToRedBall"]
    """One level, a list such as `[GoToObj,PickupLoc]`, or a suite. `minigrid-agentloop levels` lists them."""
    val_levels: Annotated[Annotated[Names, Field(min_length=1)] | None, _TRAINER | Role.VERBATIM] = None
    """The levels that training validates on. With null, they are `levels`."""
    seed: Annotated[int, Field(ge=0, lt=2**31), Role.PLAYER] = 0
    """The seed of the order of tasks, of the tiny model, and of sampling on a CPU."""
    out_dir: Annotated[str | None, Role.VERBATIM | Role.HARMLESS] = None
    """The folder for all that is written. With null, it is `runs/<recipe>_<model>_<levels>_seed<seed>`."""
    stop_at: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Role.HARMLESS | Role.OUR_TRAINER] = None
    """Training ends once every level's validation success has reached this."""
    max_logprob_gap: Annotated[PositiveFloat | None, Role.OUR_TRAINER | Role.HARMLESS] = None
    """Training stops when the sampler's and the trainer's log-probs differ by more than this."""
    max_open_episodes: Annotated[PositiveInt | None, Role.OUR_TRAINER | Role.HARMLESS] = None
    """Episodes that a trainer plays at once. With null, there are as many as vLLM's cache holds."""
    check_memory_fit: Annotated[bool, Role.HARMLESS] = True
    """Refuse a run that, by an estimate, does not fit the memory of the GPUs or the host."""
    skip_no_signal: Annotated[bool, only_for("train")] = True
    """Leave zero-advantage groups out of the update, where that changes no gradient."""
    share_prefixes: Annotated[bool, Role.HARMLESS] = True
    """Compute a prefix that sequences share only once, in a Llama or Qwen text model. It changes no gradient."""
    single_pass: Annotated[bool, Role.HARMLESS] = True
    """Spare the pass for the old log-probs where the update's own gives the same values. It changes no gradient."""
    max_refills: Annotated[int, Field(ge=0, le=100), _TRAINER] = 0
    """Rounds of dynamic sampling: each replaces a step's zero-advantage groups with new ones."""

    env: EnvSettings = EnvSettings()
    episode: Annotated[EpisodeSettings, Role.NOT_SFT] = EpisodeSettings()
    prompt: PromptSettings = PromptSettings()
    context: ContextSettings = ContextSettings()
    reward: Annotated[RewardSettings, Role.NOT_SFT | Role.PLAYER] = RewardSettings()
    credit: Annotated[CreditSettings, _TRAINER] = CreditSettings()
    imitation: Annotated[ImitationSettings, _TRAINER] = ImitationSettings()
    curriculum: Annotated[CurriculumSettings, _TRAINER] = CurriculumSettings()
    memory: MemorySettings = MemorySettings()
    attempts: AttemptSettings = AttemptSettings()
    rows: TaskSettings = TaskSettings()
    missions: MissionSettings = MissionSettings()
    log: Annotated[LogSettings, Role.HARMLESS] = LogSettings()
    eval: Annotated[EvalSettings, only_for("eval", "demos")] = EvalSettings()
    play: Annotated[PlaySettings, Role.HARMLESS] = PlaySettings()
    demos: Annotated[DemoSettings, only_for("demos")] = DemoSettings()
    sft: Annotated[SftSettings, only_for("sft")] = SftSettings()
    export: Annotated[ExportSettings, Role.HARMLESS] = ExportSettings()
    tiny: Annotated[TinySettings, only_for("train", "sft")] = TinySettings()

    @model_validator(mode="after")
    def _has_no_conflict(self) -> Self:
        refuse_conflicts(self)
        return self

    def levels_for(self, split: str) -> list[str]:
        return self.levels if split == "train" else self.val_levels or self.levels

    @property
    def all_levels(self) -> list[str]:
        return list(dict.fromkeys(self.levels + self.levels_for("val")))

    @classmethod
    def parse(cls, section: Any) -> Self:
        """A key that `section` lacks gets its default, which is what lets a run of an earlier release open."""
        try:
            return cls.model_validate(section)
        except ValidationError as error:
            # The value is left out: somebody may have pasted a secret in the wrong place.
            problems = [
                f"{'.'.join(['minigrid', *map(str, problem['loc'])])}: {problem['msg'].removeprefix('Value error, ')}"
                for problem in error.errors()
            ]
            raise ConfigError("\n".join(problems)) from None

    def values(self, roles: Role) -> dict[str, Any]:
        """The settings that have any of these roles, by dotted key. Each entry of a dictionary has its own key."""
        return self._values_of(self.keys_with(roles))

    def values_without(self, roles: Role) -> dict[str, Any]:
        """The same for those that have none of them."""
        return self._values_of([declared.key for declared in self.declarations() if not declared.roles & roles])

    def departures(self) -> list[str]:
        """The keys whose value is not the default."""
        ours = dict(flatten(self.model_dump(mode="json")))
        defaults = dict(flatten(Settings().model_dump(mode="json")))
        return [key for key in defaults | ours if ours.get(key) != defaults.get(key)]

    def _values_of(self, keys: list[str]) -> dict[str, Any]:
        wanted = tuple(f"{key}." for key in keys)
        everything = flatten(self.model_dump(mode="json"))
        return {key: value for key, value in everything if f"{key}.".startswith(wanted) and value != {}}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return self.parse(nest(values, into=self.model_dump(mode="json")))
