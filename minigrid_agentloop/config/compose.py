"""The Hydra tree, composed as verl's `main_ppo` would compose it, without importing verl."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.config.mistakes import GROUPS, explain_override, refuse_mistakes
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.config.verl_keys import defaults_for, with_verls_keys
from minigrid_agentloop.errors import ConfigError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
CONFIG_NAME = "config"
TINY = "tiny"
MODEL = "actor_rollout_ref.model.path"
ATTENTION = "actor_rollout_ref.model.override_config.attn_implementation"
ENV_VARS = "ray_kwargs.ray_init.runtime_env.env_vars"
_VERBATIM = {f"minigrid.{key}" for key in Settings.keys_with(Role.VERBATIM)}
_VERBATIM_IN_VERL = ("url", "_dir", "_file", ".path", ".name")

# configs/config.yaml names this node. A bare `main_ppo` has it too, since our verl entry point imports this module.
ConfigStore.instance().store(group="minigrid", name="default", node=Settings().model_dump(mode="json"))


@dataclass(frozen=True)
class Config:
    """A composed tree, which is read-only, and the overrides with which another process gets the same one."""

    tree: DictConfig
    overrides: tuple[str, ...]
    recipe: str | None
    given: frozenset[str]  # the keys that the user chose, singly or through any file but the recipe's and the model's
    typed: frozenset[str]  # those of them that stand on the command line
    began_as: str | None = None  # how the starting model was trained, if it is one of our exports
    rehearsing: bool = False

    @cached_property
    def settings(self) -> Settings:
        return settings_of(self.tree)

    @property
    def out_dir(self) -> Path:
        return Path(self.get("minigrid.out_dir"))

    def get(self, key: str) -> Any:
        return OmegaConf.select(self.tree, key)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        if all(self.get(key) == value for key, value in values.items()):
            return self
        tree = deepcopy(self.tree)
        overrides = list(self.overrides)
        with read_write(tree):
            for key, value in values.items():
                if OmegaConf.select(tree, key) != value:
                    overrides.append(f"++{key}={_spell(value)}")
                    OmegaConf.update(tree, key, value, merge=False, force_add=True)
        return replace(self, tree=tree, overrides=tuple(overrides))

    def without(self, key: str) -> Self:
        tree = deepcopy(self.tree)
        parent, _, name = key.rpartition(".")
        with read_write(tree), open_dict(tree):
            del OmegaConf.select(tree, parent)[name]
        # Hydra refuses to delete a null, so the key first gets another value.
        return replace(self, tree=tree, overrides=(*self.overrides, f"++{key}=0", f"~{key}"))

    def spelling_out(self, keys: Sequence[str]) -> Self:
        """The same tree, with overrides that show the values of these keys."""
        stated = set(map(key_of, self.overrides))
        shown = [as_override(key, self.get(key)) for key in keys if key not in stated]
        return replace(self, overrides=(*shown, *self.overrides))

    def was_given(self, key: str) -> bool:
        return _is_under(key, self.given)

    def was_typed(self, key: str) -> bool:
        return _is_under(key, self.typed)

    def resolved(self) -> dict[str, Any]:
        return _resolve(self.tree)


def load_config(overrides: Sequence[str] = (), directory: Path = CONFIG_DIR, name: str = CONFIG_NAME) -> Config:
    """Add `model=tiny` if the model's path is `tiny`."""
    overrides = [_quote_verbatim(override) for override in overrides]
    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise ConfigError(f"{override!r} is not an override. Write key=value, with no space around the sign.")
    if "model" not in map(key_of, overrides) and _stated_model(overrides, directory, name) == TINY:
        overrides.append(f"model={TINY}")
    config = _compose(overrides, directory, name)
    if config.get(MODEL) == TINY and not config.was_given("model"):
        config = _compose([*overrides, f"model={TINY}"], directory, name)
    _ = config.settings  # refuses a wrong setting
    return config


def settings_of(tree: DictConfig) -> Settings:
    section = _resolve(tree.minigrid) if "minigrid" in tree else {}
    if not isinstance(section, dict):
        raise ConfigError("minigrid is a section. Give its keys one by one, as in +minigrid.episode.max_turns=20.")
    if section.keys() != Settings.model_fields.keys():  # verl's stock config, with a few keys added
        section = OmegaConf.to_container(OmegaConf.merge(defaults_for(tree), section))
    return with_verls_keys(Settings.parse(section), tree)


def verl_config_dir() -> Path:
    verl = find_spec("verl")
    if verl and verl.origin:
        return Path(verl.origin).parent / "trainer/config"
    return CONFIG_DIR / "without_verl"


def as_override(key: str, value: Any) -> str:
    return f"{key}={_spell(value)}"


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _stated_model(overrides: list[str], directory: Path, name: str) -> str | None:
    """The model's path, where it can be read off without composing, which is slow."""
    root = _stated_in(directory / f"{name}.yaml")
    chosen: dict[str, Any] = {}
    for entry in root.get("defaults", ()):
        if isinstance(entry, dict):
            chosen |= entry
    chosen |= {key_of(override): override.partition("=")[2] for override in overrides}
    if MODEL in chosen or MODEL in root:
        return (root | chosen)[MODEL]
    for group in reversed(GROUPS):
        stated = _stated_in(directory / group / f"{chosen.get(group)}.yaml")
        if MODEL in stated or "defaults" in stated:
            return stated.get(MODEL)
    return None


def _stated_in(file: Path) -> dict[str, Any]:
    """A file's own values, by dotted key. If it cannot be read, Hydra will say why."""
    try:
        content = yaml.load(file.read_bytes(), yaml.CSafeLoader)
    except (OSError, yaml.YAMLError):
        return {}
    return dict(flatten(content)) if isinstance(content, dict) else {}


def _compose(overrides: list[str], directory: Path, name: str) -> Config:
    search_path = f"hydra.searchpath=[{_spell(f'file://{verl_config_dir()}')}]"

    @cache
    def defaults() -> dict[str, Any]:
        return dict(flatten(OmegaConf.to_container(compose(name, [search_path]))))

    with initialize_config_dir(str(directory.resolve()), version_base=None):
        try:
            tree = compose(name, [search_path, *overrides], return_hydra_config=True)
        except MissingConfigException as error:
            group, _, choice = (error.missing_cfg_file or "").rpartition("/")
            options = error.options or []
            raise ConfigError(
                f"There is no {group} {choice!r}; there are: {', '.join(options)}.{suggest(choice, options)}"
            ) from None
        except (HydraException, OmegaConfBaseException) as error:
            raise ConfigError(explain_override(error, defaults)) from None
        except (yaml.YAMLError, UnicodeError) as error:
            raise ConfigError(_name_the_bad_file(error, overrides, directory)) from None
        choices = dict(tree.hydra.runtime.choices)
        with open_dict(tree):
            del tree["hydra"]
        refuse_mistakes(OmegaConf.to_container(tree), defaults)
    OmegaConf.set_readonly(tree, True)
    typed = frozenset(map(key_of, overrides))
    given = set(typed)
    for group in set(GROUPS) - {"recipe", "model"}:
        given.update(_stated_in(directory / group / f"{choices.get(group)}.yaml"))
    return Config(tree, tuple(overrides), choices.get("recipe"), frozenset(given), typed)


def _name_the_bad_file(error: Exception, overrides: list[str], directory: Path) -> str:
    """Hydra's errors do not always say which file it was reading."""
    chosen = [directory / f"{override.lstrip('+').replace('=', '/', 1)}.yaml" for override in overrides]
    suspects = [str(file) for file in chosen if file.parent.name in GROUPS and file.parent.name != "model"]
    files = " or ".join(suspects) or f"A file in {directory}"
    if isinstance(error, UnicodeError):
        return f"{files} is not UTF-8 text. Save it as UTF-8."
    return f"{files} is not valid YAML: {' '.join(str(error).split())}. Indent with spaces, and not with tabs."


def _resolve(node: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(node, resolve=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _is_under(key: str, parents: frozenset[str]) -> bool:
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)


def _quote_verbatim(override: str) -> str:
    """Take URLs, paths and lists of levels as typed. Hydra's grammar would need inner quotes for many of them."""
    key, _, value = override.partition("=")
    takes_text = key_of(key) in _VERBATIM or key.endswith(_VERBATIM_IN_VERL)
    if takes_text and re.search(r"[^\w./:@+-]", value, re.ASCII) and not value.startswith(("'", '"', "[", "${")):
        return f"{key}={_spell(value)}"
    return override


def _spell(value: Any) -> str:
    """Write a value in Hydra's override grammar."""
    if value is None:
        return "null"
    if isinstance(value, list) or OmegaConf.is_list(value):
        return f"[{','.join(map(_spell, value))}]"
    if not isinstance(value, str):
        return str(value)
    if "${" in value:
        raise ConfigError(f"{value} holds '${{', which the config would read as an interpolation. Use another name.")
    is_plain = re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII)
    if is_plain and value.lower() not in ("null", "true", "false", "inf", "nan"):
        return value
    # A backslash is special only before a quote, and the closing one counts.
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", value).replace("'", r"\'")
    return f"'{escaped}'"
