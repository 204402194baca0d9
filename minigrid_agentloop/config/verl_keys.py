"""verl's own keys that bear on an episode, as the settings that they imply."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import ConfigError

_ROLLOUT = "actor_rollout_ref.rollout"


def with_verls_keys(settings: Settings, tree: DictConfig) -> Settings:
    """Where both set a limit, the lower one holds."""
    changes = _turn_limits(settings, tree) | _template_arguments(settings, tree)
    for part in ("prompt", "response"):
        limit = OmegaConf.select(tree, f"{_ROLLOUT}.{part}_length")
        if limit and limit < (getattr(settings.context, f"max_{part}_tokens") or settings.context.max_tokens):
            changes[f"context.max_{part}_tokens"] = limit
    if changes:
        settings = settings.with_values(changes)
    longest_reply = settings.context.max_response_tokens
    if longest_reply and longest_reply < settings.prompt.reply_budget:
        return settings.with_values({"prompt.max_reply_tokens": longest_reply})
    return settings


def defaults_for(tree: DictConfig) -> dict[str, Any]:
    """The `minigrid` section that verl's stock config lacks. A sequence may be as long as verl's own are."""
    section = Settings().model_dump(mode="json")
    rollout = OmegaConf.select(tree, _ROLLOUT, default={})
    if "prompt_length" in rollout:
        length = rollout.prompt_length + rollout.response_length
        section["context"]["max_tokens"] = min(length, rollout.max_model_len or length)
    return section


def _turn_limits(settings: Settings, tree: DictConfig) -> dict[str, Any]:
    replies = OmegaConf.select(tree, f"{_ROLLOUT}.multi_turn.max_assistant_turns")
    observations = OmegaConf.select(tree, f"{_ROLLOUT}.multi_turn.max_user_turns")  # verl does not count the first
    limits = [limit for limit in (replies, observations and observations + 1) if limit]
    if not limits:
        return {}
    limit = min(limits)
    ours = settings.episode
    return {
        "episode.max_turns": min(limit, ours.max_turns or limit),
        "episode.train_max_turns": ours.train_max_turns and min(limit, ours.train_max_turns),
    }


def _template_arguments(settings: Settings, tree: DictConfig) -> dict[str, Any]:
    given = OmegaConf.select(tree, "data.apply_chat_template_kwargs")
    if not given:
        return {}
    arguments: Any = OmegaConf.to_container(given, resolve=True)
    ours = dict(settings.prompt.template_kwargs)
    if settings.prompt.thinking:
        ours["enable_thinking"] = True
    changes = {}
    for name, value in arguments.items():
        if ours.get(name, value) != value:
            raise ConfigError(f"data.apply_chat_template_kwargs.{name} contradicts minigrid.prompt. Set only one.")
        changes["prompt.thinking" if name == "enable_thinking" else f"prompt.template_kwargs.{name}"] = value
    return changes
