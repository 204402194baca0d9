"""How a setting is declared: a typed field with its default, its roles and a docstring.

The keys that commands inherit and compare are derived from the roles, and docs/settings.md from the docstrings.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from minigrid_agentloop.errors import suggest


class Role(Flag):
    # A setting changes the results of every command, unless it is declared not to.
    NOT_TRAIN = auto()
    NOT_SFT = auto()
    NOT_EVAL = auto()
    NOT_DEMOS = auto()
    HARMLESS = NOT_TRAIN | NOT_SFT | NOT_EVAL | NOT_DEMOS
    INDIRECT = auto()  # what it leads to is stored, and counts in its place

    # What changes an evaluation is a rule of the game, which two results must share to be paired. The exceptions:
    PLAYER = auto()  # it belongs to who plays, or to the reward, and so is what a comparison is about
    WORDING = auto()  # only a model reads it, so the bot and random play need not share it

    INHERITED = auto()  # `eval`, `play` and `demos` take it from the run that they are given
    EXPORTED = auto()  # they also take it from an exported model, which may be anybody's
    WARM_START = auto()  # `train` and `sft` take it from the exported model that they start from
    FROM_DEMOS = auto()  # `sft` takes it from the demonstrations

    OUR_TRAINER = auto()  # verl's own trainers cannot follow it, so under them it must keep its default

    # It leads to a secret or a local file. Taken from a stored file, it could send either to any address.
    PRIVATE = auto()
    CODE = auto()  # it names a function, which is taken from a stored run only if the user trusts that run
    PATH = auto()  # it is made absolute, since Ray's workers do not share our working directory
    VERBATIM = auto()  # on the command line it is taken as typed, and needs none of Hydra's inner quotes


_NO_ROLE = Role(0)


def only_for(*commands: str) -> Role:
    """The roles of a setting that no other command reads."""
    roles = Role.HARMLESS
    for command in commands:
        roles &= ~harmless_to(command)
    return roles


def harmless_to(command: str) -> Role:
    return Role[f"NOT_{command.upper()}"]


@dataclass(frozen=True)
class Declaration:
    key: str  # dotted, and without `minigrid.`
    default: Any
    roles: Role
    meaning: str


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {key!r}.{suggest(str(key), cls.model_fields)}")
        return values

    @classmethod
    def declarations(cls, prefix: str = "", shared: Role = _NO_ROLE) -> Iterator[Declaration]:
        """A section's roles are those of each of its settings."""
        for name, field in cls.model_fields.items():
            roles = shared
            for annotation in field.metadata:
                if isinstance(annotation, Role):
                    roles |= annotation
            if isinstance(field.default, Section):
                yield from field.default.declarations(f"{prefix}{name}.", roles)
            else:
                yield Declaration(prefix + name, field.default, roles, " ".join((field.description or "").split()))

    @classmethod
    def keys_with(cls, roles: Role) -> list[str]:
        """The keys that have any of these roles."""
        return [declared.key for declared in cls.declarations() if declared.roles & roles]
