"""Describes how a KV cache lies in memory, without reference to any model."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

LAYOUT_VERSION = 1

Per = Literal["token", "sequence"]


class Frozen(BaseModel):
    """The base of the messages and their pydantic parts. It is immutable, and an unknown field is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Plane(Frozen):
    """One KV cache tensor, such as the keys, on all the layers that have it.

    Heads are the unit by which a plane is sharded over ranks. A plane that every rank holds whole has one head.
    """

    name: str
    layers: tuple[int, ...] = Field(min_length=1)
    dtype: str
    heads: PositiveInt
    head_bytes: PositiveInt  # of one head, for one token or for one sequence
    per: Per = "token"  # "sequence" for recurrent state

    def heads_on(self, rank: int, ranks: int) -> range:
        """Returns the heads that a rank holds. With fewer heads than ranks, neighbouring ranks hold the same head."""
        first = rank * self.heads // ranks
        return range(first, first + max(1, self.heads // ranks))


class Layout(Frozen):
    """The byte layout of a node's KV cache: its planes, its page size and its tensor-parallel size.

    On each rank, a page is [plane, layer, head, token], and a sequence's recurrent state is [plane, layer, head].
    """

    planes: tuple[Plane, ...] = Field(min_length=1)
    page_tokens: PositiveInt
    ranks: int = Field(default=1, ge=1, le=1024)

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        for plane in self.planes:
            if plane.heads % self.ranks != 0 and self.ranks % plane.heads != 0:
                raise ValueError(f"{plane.heads} heads of {plane.name} do not divide over {self.ranks} ranks")
        return self

    def head_stride(self, plane: Plane) -> int:
        """Returns the bytes of one head of one layer, in a page or in a sequence's state."""
        return plane.head_bytes * (self.page_tokens if plane.per == "token" else 1)

    def layer_stride(self, plane: Plane) -> int:
        """Returns the bytes of one rank's heads of one layer, in a page or in a sequence's state."""
        return self.head_stride(plane) * len(plane.heads_on(0, self.ranks))

    def plane_offset(self, plane: Plane) -> int:
        """Returns where a plane starts, in bytes from the start of a page or of a sequence's state."""
        return self._bytes(self.planes[: self.planes.index(plane)], plane.per)

    @property
    def page_bytes(self) -> int:
        """The size of one page on one rank."""
        return self._bytes(self.planes, "token")

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state on one rank. It is 0 if the model has none."""
        return self._bytes(self.planes, "sequence")

    def _bytes(self, planes: tuple[Plane, ...], per: str) -> int:
        return sum(len(plane.layers) * self.layer_stride(plane) for plane in planes if plane.per == per)
