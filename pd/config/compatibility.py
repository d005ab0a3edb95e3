"""Checks settings against each other, before anything is downloaded or loaded.

The rules are annotations on the fields in `settings.py`. A setting that would have no effect is refused, and so is a
pair that does not work together. Rules about devices, ranks and vLLM are enforced where those are set up, through
`conditions_of`, `names_with` and `gpu_defaults`.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeVar

from pd.config.rules import GpuDefault, IgnoredWith, Needs, PairRule, Rule, SingleRankOnly, UnsupportedWith, Value
from pd.config.settings import ALL_FIELDS, Settings, flag
from pd.errors import StartupError

RuleT = TypeVar("RuleT", bound=Rule)


class Condition(NamedTuple):
    """A condition on one setting."""

    name: str
    values: tuple[Value, ...] = ()
    """The values that meet the condition. With none, any value but the default does."""

    def holds(self, settings: Settings) -> bool:
        """Returns whether the settings meet the condition. They never do if their command lacks the setting."""
        field = type(settings).model_fields.get(self.name)
        if field is None:
            return False
        value = getattr(settings, self.name)
        return bool(value in self.values if self.values else value != field.default)

    @property
    def as_flag(self) -> str:
        """The condition as it is written on a command line."""
        return f"{flag(self.name)} {' or '.join(map(str, self.values))}".rstrip()

    @property
    def as_key(self) -> str:
        """The condition as it is written in a TOML file."""
        values = " or ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in self.values)
        return f"{self.name} = {values}" if values else self.name


class Conflict(NamedTuple):
    """A broken rule. Its three fields, in this order, read as a sentence."""

    given: Condition
    relation: str
    other: Condition


def conditions_of(rule_type: type[Rule]) -> list[Condition]:
    """Returns the setting and the values at which each rule of this type applies, in the order of the settings."""
    return [condition for condition, _ in _rules(rule_type)]


def names_with(rule_type: type[Rule]) -> list[str]:
    """Returns the sorted names of the settings that carry a rule of this type."""
    return sorted({condition.name for condition in conditions_of(rule_type)})


def gpu_defaults() -> dict[str, int]:
    """Returns the defaults that differ on a GPU, by the setting's name."""
    return {condition.name: rule.value for condition, rule in _rules(GpuDefault)}


def find_conflicts(settings: Settings, roles: Collection[str] = ()) -> Iterator[Conflict]:
    """Yields each rule that the settings break. `roles` are those of the nodes that will run with them."""
    for given, needed in _active_pairs(Needs, settings):
        if not needed.holds(settings):
            yield Conflict(given, "needs", needed)

    for given, other in _active_pairs(IgnoredWith, settings):
        if other.holds(settings):
            yield Conflict(given, "has no effect with", other)

    for given, other in _active_pairs(UnsupportedWith, settings):
        if other.holds(settings):
            yield Conflict(given, "is not built to work with", other)

    for given in conditions_of(SingleRankOnly):
        for role in roles:
            if given.holds(settings) and Condition(f"{role}_tp").holds(settings):
                yield Conflict(given, "is not built for a node of several ranks; use", Condition(f"{role}_tp", (1,)))


def check_compatibility(settings: Settings, roles: Collection[str] = ()) -> None:
    """Raises StartupError for the first rule that the settings break."""
    for given, relation, other in find_conflicts(settings, roles):
        raise StartupError(f"{given.as_flag} {relation} {other.as_flag}")


def _rules(rule_type: type[RuleT]) -> Iterator[tuple[Condition, RuleT]]:
    for name, field in ALL_FIELDS.items():
        for rule in field.metadata:
            if isinstance(rule, rule_type):
                yield Condition(name, () if rule.when is None else (rule.when,)), rule


def _active_pairs(rule_type: type[PairRule], settings: Settings) -> Iterator[tuple[Condition, Condition]]:
    """Yields both conditions of each rule whose own setting is in use."""
    for given, rule in _rules(rule_type):
        if given.holds(settings):
            yield given, Condition(rule.other, rule.values)
