"""Offsets: known amounts that are added to each row's prediction."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from numbers import Real

import numpy as np

from gdjax.data import shards
from gdjax.data.block import Block, Source
from gdjax.errors import DataError


def is_constant(offset: object) -> bool:
    return isinstance(offset, Real)


def with_constant(source: Source, offset: float) -> Source:
    """The same offset for every row."""
    if not np.isfinite(offset):
        raise DataError(f"offset must be finite, not {offset}")

    def add(block: Block) -> Block:
        return block._replace(offset=np.full(len(block.X), float(offset)))

    def read() -> Iterator[Block]:
        return map(add, chain.from_iterable(map(shards.on_host, source.read())))

    return replace(source, read=read, reading=replace(source.reading, offset=True))


def moved_to_y(source: Source) -> Source:
    """For a loss of h − y alone, an offset is the same as a smaller y."""

    def move(block: Block) -> Block:
        if block.offset is None:
            return block
        with shards.own_settings():
            offset = block.offset.astype(float).reshape(-1, *[1] * (block.y.ndim - 1))
            return block._replace(y=block.y - offset, offset=None)

    return (
        replace(source, read=lambda: map(move, source.read())) if source.reading.offset else source
    )
