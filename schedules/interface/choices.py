"""A schedule as data: the config that each rule used, and the others that it could have."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from opkiln.dsl.errors import ArgumentError

FORMAT_VERSION = 1
_MOST = 1_000_000  # for one of `Sizes`

Config = TypeVar("Config")
# By decision and then by field: a value, or all the legal values.
Settings = dict[str, dict[str, Any]]


class Space(Settings):
    """The legal values of a plan's settings, and the rules that the plan is made by."""

    rules: frozenset[str] = frozenset()


class Sizes(tuple[int, ...]):
    """The sizes that a tuner tries, for a field that may also be any from 1 to a million.

    A heuristic may then compute its size, and still change without refusing a stored one.
    """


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
        self._decisions: dict[int, list[str]] = defaultdict(list)  # by group, less its number
        self._given_by_group: dict[str, Settings] = defaultdict(dict)
        for key, fields in self.given.items():
            group, _, decision = key.partition(".")
            self._given_by_group[group][decision] = fields

    def pick(self, rule: str, heuristic: Config, **options: Sequence[Any]) -> Config:
        """Return a copy of the dataclass `heuristic`. `options` has each field's legal values."""
        fields = self._decide(rule, dataclasses.asdict(heuristic), options)  # type: ignore[call-overload]
        return dataclasses.replace(heuristic, **fields)  # type: ignore[type-var]

    def switch(self, rule: str, field: str, usual: bool | None = None) -> bool:
        """Decide yes or no. By default it is yes, unless a whole config has no word of `rule`."""
        usual = not self.omits(rule) if usual is None else usual
        return self._decide(rule, {field: usual}, {field: (False, True)})[field]

    def _decide(
        self, rule: str, fields: dict[str, Any], options: Mapping[str, Sequence[Any]]
    ) -> dict[str, Any]:
        decision = f"{rule}.{self._counts[self.group, rule]}"
        key = f"{self.group}.{decision}"
        self._decisions[self.group].append(decision)
        self._counts[self.group, rule] += 1
        self.space[key] = {f: sorted({value, *options.get(f, ())}) for f, value in fields.items()}
        for field, value in self.given.get(key, {}).items():
            legal = self.space[key].get(field)
            if isinstance(options.get(field), Sizes) and type(value) is int and 0 < value <= _MOST:
                legal = sorted({value, *self.space[key][field]})
            if legal is not None and value in legal:
                fields[field] = legal[legal.index(value)]
            elif self.strict:
                allowed = f"allowed are {legal}" if legal else f"its fields are {list(fields)}"
                raise ArgumentError(
                    f"config does not fit this operator: "
                    f"it sets {field} of {key} to {value!r}; {allowed}"
                )
        self.taken[key] = fields
        return fields

    def given_for(self, group: int) -> str:
        """Return what is given for a group, in a form that is the same for any group."""
        return dump(self._given_by_group[str(group)])

    def repeat(self, earlier: int, group: int) -> None:
        """Record for `group` all that was decided for an earlier one."""
        self._decisions[group] += self._decisions[earlier]
        for decision in self._decisions[earlier]:
            for table in (self.taken, self.space):
                table[f"{group}.{decision}"] = {**table[f"{earlier}.{decision}"]}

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
            f"config {key}: {', '.join(f'{f}={value}' for f, value in self.taken[key].items())}"
            for key in (f"{group}.{decision}" for decision in self._decisions[group])
        ]

    def to_json(self) -> str:
        """Return the config that was chosen. Call it once the whole plan is made."""
        if self.strict and (unused := [key for key in self.given if key not in self.taken]):
            raise ArgumentError(
                f"config does not fit this operator: it has settings for {', '.join(unused)}, "
                f"and the plan decides {', '.join(self.taken) or 'nothing'}"
            )
        return dump(self.taken)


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
