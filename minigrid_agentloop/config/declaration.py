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
    # It changes the results of this command, which therefore refuses to resume with another value.
    TRAIN = auto()
    SFT = auto()
    EVAL = auto()
    DEMOS = auto()

    INHERITED = auto()  # `eval`, `play` and `demos` take it from the run that they are given
    EXPORTED = auto()  # they also take it from an exported model, which may be anybody's
    WARM_START = auto()  # `train` and `sft` take it from the exported model that they start from
    FROM_DEMOS = auto()  # `sft` takes it from the demonstrations

    PAIRED = auto()  # two results are compared seed by seed only if it matches
    PAIRED_FOR_MODELS = auto()  # the same, unless one of the two is the bot or random play

    OUR_TRAINER = auto()  # verl's own trainers cannot follow it, so under them it must keep its default

    # It leads to a secret or a local file. Taken from a stored file, it could send either to any address.
    PRIVATE = auto()
    CODE = auto()  # it names a function, which is taken from a stored run only if the user trusts that run
    PATH = auto()  # it is made absolute, since Ray's workers do not share our working directory
    VERBATIM = auto()  # on the command line it is taken as typed, and needs none of Hydra's inner quotes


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
    def declarations(cls, prefix: str = "") -> Iterator[Declaration]:
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                yield from field.default.declarations(f"{prefix}{name}.")
                continue
            roles = Role(0)
            for annotation in field.metadata:
                if isinstance(annotation, Role):
                    roles |= annotation
            yield Declaration(prefix + name, field.default, roles, " ".join((field.description or "").split()))

    @classmethod
    def keys_with(cls, roles: Role) -> list[str]:
        """The keys that have any of these roles."""
        return [declared.key for declared in cls.declarations() if declared.roles & roles]
