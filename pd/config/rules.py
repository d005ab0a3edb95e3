"""The rules that a setting can carry, as annotations on its field in `settings.py`.

    draft_tokens: Annotated[int, Needs("speculate"), GpuDefault(128), SameOnAllRanks()] = 22

A rule applies when its setting has any value but the default. With `when`, it applies to that one value instead.
SameOnAllRanks, GpuDefault and IgnoredByVllm are the exceptions, as their docstrings say.
`compatibility.py` checks the rules between settings, and lists the others for the code that enforces them.
"""

from dataclasses import dataclass, field

Value = str | int


@dataclass(frozen=True)
class Rule:
    """The base of all rules."""

    when: Value | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class PairRule(Rule):
    """A rule about a second setting, which has one of `values`, or any value but its default if none are listed."""

    other: str
    values: tuple[Value, ...] = ()


class Needs(PairRule):
    """The setting is refused without the other."""


class IgnoredWith(PairRule):
    """The setting would have no effect beside the other, so the pair is refused."""


class UnsupportedWith(PairRule):
    """The two settings are not built to work together, so the pair is refused."""


class SingleRankOnly(Rule):
    """The setting is refused for a node that uses tensor parallelism."""


class SameOnAllRanks(Rule):
    """All ranks of a node must have the same value, be it the default or not. Rank 0 refuses one that differs."""


class GpuOnly(Rule):
    """The setting is refused on the cpu device."""


class CpuOnly(Rule):
    """The setting is refused on a GPU."""


@dataclass(frozen=True)
class GpuDefault(Rule):
    """On a GPU, this value replaces the field's default."""

    value: int


class UnsupportedByVllm(Rule):
    """A prefill node with `--engine vllm` cannot honour the setting, and refuses it from any source."""


class IgnoredByVllm(Rule):
    """The setting tunes pd's own engine, so `pd prefill --engine vllm` refuses the flag, whatever its value.

    A file or a variable may still set it, because other nodes may read the same file or environment.
    """
