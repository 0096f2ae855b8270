"""A schedule as data: the config that each rule used, and the others that it could have."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from opkiln.dsl.errors import ArgumentError

FORMAT_VERSION = 1

Config = TypeVar("Config")
# By decision and then by field: a value, or all the legal values.
Settings = dict[str, dict[str, Any]]


class Space(Settings):
    """The legal values of a plan's settings, and the rules that the plan is made by."""

    rules: frozenset[str] = frozenset()


class Choices:
    """Hands each rule its config: the heuristic's, with whatever `given` says instead.

    A decision is named by its group of stages, its rule and a count, as in "2.contraction.0".
    Unless `strict`, settings that do not fit are dropped, as a tuner needs when one change makes
    the decisions after it come out differently.
    """

    def __init__(self, given: str | None = None, *, strict: bool = True) -> None:
        self.given, self.strict = {} if given is None else parse(given), strict
        self.taken: Settings = {}
        self.space = Space()
        self.group = 0
        self._counts = Counter[tuple[int, str]]()

    def pick(self, rule: str, heuristic: Config, **options: Sequence[Any]) -> Config:
        """Return a copy of the dataclass `heuristic`. `options` has each field's legal values."""
        key = f"{self.group}.{rule}.{self._counts[self.group, rule]}"
        self._counts[self.group, rule] += 1
        fields = dataclasses.asdict(heuristic)  # type: ignore[call-overload]
        self.space[key] = {f: sorted({value, *options.get(f, ())}) for f, value in fields.items()}
        for field, value in self.given.get(key, {}).items():
            legal = self.space[key].get(field)
            if legal is not None and value in legal:
                fields[field] = legal[legal.index(value)]
            elif self.strict:
                allowed = f"allowed are {legal}" if legal else f"its fields are {list(fields)}"
                raise ArgumentError(
                    f"config does not fit this operator: "
                    f"it sets {field} of {key} to {value!r}; {allowed}"
                )
        self.taken[key] = fields
        return dataclasses.replace(heuristic, **fields)  # type: ignore[type-var]

    def given_for(self, group: int) -> str:
        """Return what is given for a group, in a form that is the same for any group."""
        return dump(dict(_of_group(self.given, group)))

    def repeat(self, earlier: int, group: int) -> None:
        """Record for `group` all that was decided for an earlier one."""
        for table in (self.taken, self.space):
            table.update(
                {f"{group}.{key}": {**fields} for key, fields in _of_group(table, earlier)}
            )

    def adopt(self, rule: str) -> None:
        """Record that `rule` took a stage."""
        self.space.rules |= {rule}

    def omits(self, rule: str) -> bool:
        """Return whether a whole config was given, with no decision whose name begins so."""
        return self.strict and bool(self.given) and not any(f".{rule}" in k for k in self.given)

    def group_omits(self, rule: str) -> bool:
        """Return whether a whole config was given, with no such decision for the current group."""
        return self.strict and bool(self.given) and f"{self.group}.{rule}.0" not in self.given

    def is_given(self, rule: str) -> bool:
        """Return whether a whole config has the current group's next decision of `rule`."""
        return self.strict and f"{self.group}.{rule}.{self._counts[self.group, rule]}" in self.given

    def has_picked(self, rule: str) -> bool:
        """Return whether `rule` has asked for a config in the current group."""
        return self._counts[self.group, rule] > 0

    def explain(self, group: int) -> list[str]:
        return [
            f"config {key}: {', '.join(f'{field}={value}' for field, value in fields.items())}"
            for key, fields in self.taken.items()
            if key.startswith(f"{group}.")
        ]

    def to_json(self) -> str:
        """Return the config that was chosen. Call it once the whole plan is made."""
        if self.strict and (unused := [key for key in self.given if key not in self.taken]):
            raise ArgumentError(
                f"config does not fit this operator: it has settings for {', '.join(unused)}, "
                f"and the plan decides {', '.join(self.taken) or 'nothing'}"
            )
        return dump(self.taken)


def _of_group(settings: Settings, group: int) -> list[tuple[str, dict[str, Any]]]:
    prefix = f"{group}."
    return [(key[len(prefix) :], v) for key, v in settings.items() if key.startswith(prefix)]


def dump(settings: Mapping[str, Mapping[str, Any]]) -> str:
    return json.dumps({"version": FORMAT_VERSION, "choices": settings}, sort_keys=True)


def parse(text: str) -> Settings:
    try:
        config = json.loads(text)
        version, settings = config["version"], {k: {**v} for k, v in config["choices"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(
            f"config is {text!r}; it must be what kernel.config.to_json() gave"
        ) from error
    if version != FORMAT_VERSION:
        raise ArgumentError(
            f"config has format version {version!r}; this opkiln reads {FORMAT_VERSION}"
        )
    return settings
