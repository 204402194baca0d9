"""Settings that cannot go together. Each table maps what a feature needs, and why, to whether that is unmet."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from minigrid_agentloop.config.settings import Settings


def refuse_conflicts(settings: "Settings") -> None:
    env, prompt, attempts = settings.env, settings.prompt, settings.attempts
    of_skills = {
        "prompt.max_actions=1, since the legal skills change with each": prompt.max_actions > 1,
        "prompt.action_pattern=null, since they have their own parser": prompt.action_pattern,
        "episode.on_unreadable=tell, since going forward is no skill": settings.episode.on_unreadable != "tell",
        "env.text_style=null, since they have their own wording": env.text_style,
        "env.view=text or text+image, since the text lists them": "text" not in env.view,
        "env.whole_map=false, since they reach only what has been seen": env.whole_map,
    }
    of_constrained_choice = {
        "prompt.format=action or tool, since a thought is free text": prompt.format == "thought",
        "prompt.thinking=false, since a thought is free text": prompt.thinking,
        "prompt.max_actions=1, since it chooses one action": prompt.max_actions > 1,
        "prompt.action_pattern=null, since a pattern lists no actions": prompt.action_pattern,
        "eval.policy=hf or vllm, since an endpoint takes no token ids": settings.eval.policy == "openai",
    }
    of_tools = {
        "prompt.max_actions=1, since each call gets an observation of its own": prompt.max_actions > 1,
        "prompt.action_pattern=null, since the tools are MiniGrid's actions": prompt.action_pattern,
    }
    of_the_whole_map = {"env.text_style=null, since BALROG has no words for what is behind": env.text_style == "balrog"}
    of_a_split_by_mission = {
        "attempts.new_layout=false, since a new layout has a new mission": attempts.count > 1 and attempts.new_layout
    }
    features: list[tuple[str, object, Mapping[str, object]]] = [
        ("skills need", env.actions == "skills", of_skills),
        ("prompt.constrained needs", prompt.constrained, of_constrained_choice),
        ("prompt.format=tool needs", prompt.format == "tool", of_tools),
        ("env.whole_map needs", env.whole_map, of_the_whole_map),
        ("missions.held_out needs", settings.missions.held_out, of_a_split_by_mission),
    ]
    for feature, is_on, needs in features:
        for need, is_unmet in needs.items():
            if is_on and is_unmet:
                raise ValueError(f"{feature} minigrid.{need}.")
