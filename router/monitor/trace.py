"""One request's times, as its router saw them. It holds no text and no tokens."""

from dataclasses import dataclass
from typing import Any

PHASES = ("queue", "prefill", "transfer", "first_step")
"""They add up to the time to the first token."""


@dataclass
class FirstTokenTimes:
    """How far the attempt that makes the first token has come. Earlier attempts count as waiting."""

    leased_at: float
    decode_node: str
    prefill_node: str | None
    needs_prefill: bool
    prefilled_at: float | None = None
    waited_s: float = 0.0  # in the prefill node's queue
    transfer_s: float = 0.0  # after the last chunk was computed


@dataclass(eq=False)
class RequestTrace:
    id: str = ""
    arrived_at: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    attempts: int = 0
    first_token_times: FirstTokenTimes | None = None
    first_token_at: float | None = None
    last_token_at: float = 0.0
    ended_at: float | None = None
    outcome: str = "running"
    client: bytes = b""  # the digest of its API key

    def phases(self, now: float) -> dict[str, float]:
        """A decode node that reads a prompt samples as it reads the last chunk, so that is all prefill."""
        end, way = self.first_token_at or self.ended_at or now, self.first_token_times
        if way is None:
            return dict.fromkeys(PHASES, 0.0) | {"queue": end - self.arrived_at}

        prefilled_at = (way.prefilled_at or end) if way.needs_prefill else way.leased_at
        waited_s = min(way.waited_s, prefilled_at - way.leased_at)
        transfer_s = min(way.transfer_s, prefilled_at - way.leased_at - waited_s)
        return {
            "queue": way.leased_at - self.arrived_at + waited_s,
            "prefill": prefilled_at - way.leased_at - waited_s - transfer_s,
            "transfer": transfer_s,
            "first_step": end - prefilled_at,
        }

    def describe(self, now: float) -> dict[str, Any]:
        generation_s = (self.ended_at or now) - self.first_token_at if self.first_token_at else 0.0
        return {
            "id": self.id,
            "age_s": now - self.arrived_at,
            "outcome": self.outcome,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "generated_tokens": self.generated_tokens,
            "attempts": self.attempts,
            "prefill_node": self.first_token_times and self.first_token_times.prefill_node,
            "decode_node": self.first_token_times and self.first_token_times.decode_node,
            "phases": self.phases(now) | {"generation": generation_s},
        }
