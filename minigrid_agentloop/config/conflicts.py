"""Settings that cannot go together."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from minigrid_agentloop.config.settings import Settings


def refuse_conflicts(settings: "Settings") -> None:
    env = settings.env
    prompt = settings.prompt
    if env.actions == "skills":
        who = "skills need"
        _require(prompt.max_actions == 1, who, "prompt.max_actions=1, since the legal skills change with each")
        _require(not prompt.action_pattern, who, "prompt.action_pattern=null, since they have their own parser")
        tells = settings.episode.on_unreadable == "tell"
        _require(tells, who, "episode.on_unreadable=tell, since going forward is no skill")
        _require(not env.text_style, who, "env.text_style=null, since they have their own wording")
        _require("text" in env.view, who, "env.view=text or text+image, since the text lists them")
        _require(not env.whole_map, who, "env.whole_map=false, since they reach only what has been seen")
    if prompt.constrained:
        who = "prompt.constrained needs"
        _require(prompt.format != "thought", who, "prompt.format=action or tool, since a thought is free text")
        _require(not prompt.thinking, who, "prompt.thinking=false, since a thought is free text")
        _require(prompt.max_actions == 1, who, "prompt.max_actions=1, since it chooses one action")
        _require(not prompt.action_pattern, who, "prompt.action_pattern=null, since a pattern lists no actions")
        _require(not prompt.parser, who, "prompt.parser=null, since a parser lists no replies")
        plays = settings.eval.policy == "openai" and "teacher" not in settings.imitation.active
        _require(not plays, who, "eval.policy=hf or vllm, since an endpoint takes no token ids")
    if prompt.format == "tool":
        who = "prompt.format=tool needs"
        _require(prompt.max_actions == 1, who, "prompt.max_actions=1, since each call gets an observation of its own")
        _require(not prompt.action_pattern, who, "prompt.action_pattern=null, since the tools are MiniGrid's actions")
        _require(not prompt.parser, who, "prompt.parser=null, since the model's own tool parser reads a call")
    if env.whole_map:
        who = "env.whole_map needs"
        _require(env.text_style != "balrog", who, "env.text_style=null, since BALROG has no words for what is behind")
    if settings.missions.held_out and settings.attempts.count > 1:
        who = "missions.held_out needs"
        _require(
            not settings.attempts.new_layout, who, "attempts.new_layout=false, since a new layout has a new mission"
        )
    for method in settings.imitation.active.keys() - settings.imitation.functions.keys():
        _refuse_false_lessons(method, settings)


def _refuse_false_lessons(method: str, settings: "Settings") -> None:
    who = f"imitation.weights.{method} needs"
    _require(settings.attempts.count == 1, who, "attempts.count=1, since it plays one attempt again")
    _require(settings.memory.mode == "none", who, "memory.mode=none, since it plays without a notebook")
    if method != "teacher":
        why = "since a thought is not true of another history"
        _require(settings.prompt.format != "thought", who, f"prompt.format=action or tool, {why}")
        _require(not settings.prompt.thinking, who, f"prompt.thinking=false, {why}")
    if method == "shortcut":
        has_memory = any("memorys" in level.casefold() for level in settings.levels)
        _require(not has_memory, who, "levels without Memory, where the shortest way skips the cue and is a guess")


def _require(is_met: bool, who: str, need: str) -> None:
    if not is_met:
        raise ValueError(f"{who} minigrid.{need}.")
