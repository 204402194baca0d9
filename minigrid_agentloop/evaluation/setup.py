"""Who plays. A run's folder brings its own model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.settings import EvalSettings, Settings
from minigrid_agentloop.data.notebooks import MAX_BYTES, Texts
from minigrid_agentloop.data.task_files import training_layouts
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import read_user_text
from minigrid_agentloop.storage import digests
from minigrid_agentloop.storage.run_folder import holding, read_run
from minigrid_agentloop.storage.trained import (
    Checkpoint,
    base_of_adapter,
    check_base,
    find_checkpoint,
    inherited_layouts,
    join_layouts,
    read_layouts,
    read_note,
)

_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Player:
    name: str
    kind: str  # bot, random, function, base, SFT, RL, SFT+RL or API
    model: str | None = None
    adapter: str | None = None
    run: Path | None = None
    step: int = 0
    checkpoint: Path | None = None
    notebooks: dict[str, str] = field(default_factory=dict)  # the checkpoint's
    trained_with: dict[str, Any] = field(default_factory=dict)  # the tokenizer and the template of those weights
    tokenizer: str | None = None  # these two are the user's, and win
    chat_template: str | None = None
    function: str | None = None  # the digest of a policy in Python

    def describe(self) -> dict[str, Any]:
        weights = {"model": self.model, "adapter": self.adapter, "run": self.run and str(self.run), "step": self.step}
        others = {"tokenizer": self.tokenizer, "chat_template": self.chat_template, "function": self.function}
        return {"name": self.name, "kind": self.kind, **weights, **others}

    def digests(self, is_served: bool) -> dict[str, str | None]:
        """An endpoint's weights are its own, whatever lies here under their name."""
        found = {"player.run": digests.of_path(str(self.checkpoint)) if self.checkpoint else None}
        for key, folder in {"model": self.model, "adapter": self.adapter, "tokenizer": self.tokenizer}.items():
            parts = [digests.of_path(folder), digests.of_configuration(folder)] if folder and not is_served else []
            found[f"player.{key}"] = "".join(filter(None, parts))
        return found

    def trained_layouts(self) -> dict[str, set[str]]:
        listed = [read_layouts(folder) for folder in (self.run, self.model, self.adapter) if folder]
        if self.run and (run := read_run(self.run)):
            listed += [training_layouts(self.run), inherited_layouts(run["actor_rollout_ref"]["model"])]
        return join_layouts(*listed)


def run_of(settings: Settings) -> tuple[Path, dict[str, Any]] | None:
    """Return the training run that `minigrid.eval.model` names, if it names one."""
    folder = Path(settings.eval.model).expanduser() if settings.eval.model else None
    run = read_run(folder) if folder else None
    if folder and run and run["command"] not in ("train", "sft"):
        raise ConfigError(f"{folder} holds {holding(run)}. minigrid.eval.model takes a model or a training run.")
    return (folder.resolve(), run) if folder and run else None


def choose_player(settings: Settings, config: Config | None = None) -> Player:
    """verl's keys in `config` may name the model, its tokenizer and its template."""
    options = settings.eval
    found = run_of(settings)
    folder = found[0] if found else None
    if options.policy in ("bot", "random"):
        return Player(options.name or options.policy, options.policy, run=folder)
    if options.policy == "openai":
        served = options.api_model or (None if found else options.model)
        if not options.base_url or not served:
            raise ConfigError(
                "An endpoint needs minigrid.eval.base_url, such as http://localhost:8000/v1, and its name for the "
                "model in minigrid.eval.model (or, beside a run's folder, in minigrid.eval.api_model)."
            )
        return Player(options.name or served, options.kind or "API", served, run=folder)
    if found and options.adapter:
        raise ConfigError("A run's folder brings its own weights. With minigrid.eval.adapter, give a plain model.")
    if found:
        player = _trained_player(find_checkpoint(*found, options.step), options)
    elif options.step is not None:
        raise ConfigError("minigrid.eval.step names a checkpoint. Give a run's folder in minigrid.eval.model.")
    else:
        player = _model_player(options, config)
    if config is None:
        return player
    tokenizer = config.get("actor_rollout_ref.model.tokenizer_path")
    template = config.get("actor_rollout_ref.model.custom_chat_template")
    return replace(player, tokenizer=tokenizer and _located(tokenizer), chat_template=template)


def notebooks_for(player: Player, settings: Settings) -> Texts:
    """Copies of the notebooks in minigrid.memory.dir, or else of those that came with the weights."""
    memory = settings.memory
    exported = Path(player.adapter or player.model or "", "memory")
    if memory.mode == "none":
        if memory.dir:
            raise ConfigError("minigrid.memory.dir has no effect without a notebook. Add memory=shared.")
        return {}
    if not memory.dir and (player.run or not player.model or not exported.is_dir()):
        return player.notebooks
    folder = Path(memory.dir or exported).expanduser()
    files = sorted(folder.glob("*_train.md")) or sorted(folder.glob("*.md"))
    if not files:
        raise ConfigError(f"{folder} holds no notebook. Put a markdown file there, or unset minigrid.memory.dir.")
    return {file.name: read_user_text(file, MAX_BYTES) for file in files}


def _model_player(options: EvalSettings, config: Config | None) -> Player:
    key = "actor_rollout_ref.model.path"
    model = options.model
    adapter = options.adapter
    if model and not adapter and Path(model, _ADAPTER_CONFIG).expanduser().exists():
        adapter = model
        model = None
    if adapter:
        adapter = str(Path(adapter).expanduser().resolve())
        if not Path(adapter, _ADAPTER_CONFIG).exists():
            raise ConfigError(f"{adapter} is not a PEFT adapter: it has no {_ADAPTER_CONFIG}.")
        model = model or base_of_adapter(Path(adapter))
    model = model or (config.get(key) if config and (config.recipe or config.was_given(key)) else None)
    if not model or model == "tiny":
        raise ConfigError("Say who plays: minigrid.eval.model=MODEL or a run's folder, or minigrid.eval.policy=bot.")
    model = _located(model)
    note = read_note(adapter or model) or {"kind": "SFT" if adapter else "base"}
    trained_with = {}
    if adapter:
        check_base(model, note.get("base_digest"), adapter)
        if Path(adapter, "tokenizer_config.json").exists():
            trained_with = {"tokenizer_path": adapter}
    name = options.name or Path(adapter or model).name
    return Player(name, options.kind or note["kind"], model, adapter, trained_with=trained_with)


def _located(name: str) -> str:
    """A folder's absolute path, or else a name on the hub."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.exists() else name


def _trained_player(checkpoint: Checkpoint, options: EvalSettings) -> Player:
    return Player(
        name=options.name or f"{checkpoint.folder.name}, step {checkpoint.step}",
        kind=options.kind or checkpoint.kind,
        model=checkpoint.base_model,
        adapter=None if checkpoint.step else checkpoint.model_config["lora_adapter_path"],
        run=checkpoint.folder,
        step=checkpoint.step,
        checkpoint=checkpoint.shards,
        trained_with=checkpoint.model_config,
        notebooks=checkpoint.notebooks,
    )
