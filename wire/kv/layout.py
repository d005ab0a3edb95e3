"""How a KV cache lies in memory, described without reference to any model."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

LAYOUT_VERSION = 1

Per = Literal["token", "sequence"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Plane(Frozen):
    """One kind of cached value, such as keys, on the layers that have it.

    Heads are the unit that is dealt out to ranks. A plane that is whole on every rank has one head.
    """

    name: str
    layers: tuple[int, ...] = Field(min_length=1)
    dtype: str
    heads: PositiveInt
    head_bytes: PositiveInt
    per: Per = "token"

    def heads_on(self, rank: int, ranks: int) -> range:
        """With fewer heads than ranks, neighbouring ranks hold the same head."""
        first = rank * self.heads // ranks
        return range(first, first + max(1, self.heads // ranks))


class Layout(Frozen):
    """On each rank, a page is [plane, layer, head, token] and a sequence's state is [plane, layer, head]."""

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
        return plane.head_bytes * (self.page_tokens if plane.per == "token" else 1)

    def layer_stride(self, plane: Plane) -> int:
        return self.head_stride(plane) * len(plane.heads_on(0, self.ranks))

    def plane_offset(self, plane: Plane) -> int:
        """From the start of a page, or of a sequence's state."""
        return self._bytes(self.planes[: self.planes.index(plane)], plane.per)

    @property
    def page_bytes(self) -> int:
        return self._bytes(self.planes, "token")

    @property
    def state_bytes(self) -> int:
        return self._bytes(self.planes, "sequence")

    def _bytes(self, planes: tuple[Plane, ...], per: str) -> int:
        return sum(len(plane.layers) * self.layer_stride(plane) for plane in planes if plane.per == per)
