"""Dealing rows into folds, and the training and validation rows of each fold."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import jax
import numpy as np

from gdjax.arrays import Bools, Ints
from gdjax.data.block import Block
from gdjax.data.dataset import Dataset
from gdjax.data.shards import beside_rows, row_cells, whole
from gdjax.design.terms import Terms, shared_terms
from gdjax.errors import DataError

FORWARD_FOLDS = 5
HELD_CELLS = 2**22  # a stream that ends within this many values is shuffled as an array is
WINDOW = 2**14  # rows that are shuffled together in a longer stream

Deal = Callable[[Iterator[Block]], Iterable[Block]]


class Folds:
    """Rows in numbered groups. Each fold validates on one group and trains on the others.

    Going forward, a fold trains only on the groups before its own, and group 0 is no fold's own.
    """

    def __init__(self, source: Dataset, labels: tuple[Any, ...], deal: Deal, forward: bool) -> None:
        self.labels, self.forward = labels, forward
        self._first = 1 if forward else 0  # the group of fold 0
        self.groups = len(labels) + self._first
        self._source, self._deal = source, deal
        self._counts: list[Ints] | None = None
        self.dataset = replace(source, source=replace(source.source, read=self._read))
        ends = np.cumsum([column.width for column in source.source.columns])
        self._indicators = [
            slice(end - column.width, end)
            for column, end in zip(source.source.columns, ends, strict=True)
            if column.kind == "category"
        ]
        self._dealt: Block | None = None  # all but X, where that stays on its devices
        if placed := source.in_place:
            rest = placed._replace(X=None).map(whole)._replace(X=np.empty((len(placed.X), 0)))
            (self._dealt,) = self._read([rest])
            groups = beside_rows(np.asarray(self._dealt.groups), placed)
            self.dataset = source.holding(placed._replace(groups=groups))

    def _read(self, blocks: Iterable[Block] | None = None) -> Iterator[Block]:
        """The first pass also counts, in each group, the rows and those of each level."""
        blocks = self._deal(iter(blocks or self._source.read()))
        if self._counts is not None:
            yield from blocks
            return
        sizes = [1, *(span.stop - span.start + 1 for span in self._indicators)]
        counts = [np.zeros((self.groups, size), int) for size in sizes]
        for block in blocks:
            _count(counts[0], block, 0)
            for count, levels in zip(counts[1:], self._levels(block), strict=True):
                _count(count, block, levels)
            yield block
        self._counts = counts

    def _levels(self, block: Block) -> list[Ints]:
        """For each category, the number of each row's indicator from 1, or 0 for none."""
        return list(block.X.codes.T) if self._indicators else []

    @cached_property
    def _census(self) -> list[Ints]:
        """Rows (groups, 1), and then for each category the rows of each level (groups, levels)."""
        if self._counts is None:
            sum(1 for _ in self.dataset.read())
        by_host = self.dataset.gather(self._counts)
        return [np.sum(shares, axis=0) for shares in zip(*by_host, strict=True)]

    @cached_property
    def _trained(self) -> list[Ints]:
        """The census of the rows that each group is validated against."""
        return list(map(self._others, self._census))

    def _others(self, count: Ints) -> Ints:
        others: Ints = (count.cumsum(axis=0) if self.forward else count.sum(axis=0)) - count
        return others

    @property
    def rows(self) -> int:
        """Of all the groups, not counting those of zero weight."""
        return int(self._census[0].sum())

    @cached_property
    def training_rows(self) -> Ints:
        rows = self._trained[0][self._first :, 0]
        for fold in np.flatnonzero(rows == 0)[:1]:
            raise DataError(f"fold {self.labels[fold]!r} leaves no rows to train on")
        return rows

    @cached_property
    def validation_rows(self) -> Ints:
        """For each fold, not counting rows whose category its training rows lack."""
        pairs = zip(self._census, self._trained, strict=True)
        if not any(((own > 0) & (trained == 0))[self._first :].any() for own, trained in pairs):
            return self._census[0][self._first :, 0]
        count = np.zeros((self.groups, 1), int)
        for block in self.validation().read():
            _count(count, block, 0)
        return np.asarray(np.sum(self.dataset.gather(count), axis=0)[self._first :, 0])

    @property
    def unseen(self) -> Ints:
        return self._census[0][self._first :, 0] - self.validation_rows

    def check_classes(self) -> None:
        """A class that a fold never trains on would give every candidate an infinite loss."""
        classes = self.dataset.source.reading.classes
        count = np.zeros((self.groups, len(classes)), int)
        for block in self.dataset.read():
            _count(count, block, np.asarray(block.y[:, 0], int))
        count = np.sum(self.dataset.gather(count), axis=0)
        for fold, at in np.argwhere(self._others(count)[self._first :] == 0)[:1].tolist():
            raise DataError(
                f"fold {self.labels[fold]!r} has no row of class {classes[at]!r} to train on: "
                "leave that class out, join it to another, or give folds that share out its rows"
            )

    def training(self, fold: int) -> Dataset:
        compare = np.less if self.forward else np.not_equal
        return self._only(lambda block: compare(np.asarray(block.groups), fold + self._first))

    def validation(self, fold: int | None = None) -> Dataset:
        """Of one fold, or of all."""
        seen = [trained > 0 for trained in self._trained[1:]]

        def chosen(block: Block) -> Bools:
            groups = np.asarray(block.groups)
            keep = groups >= self._first if fold is None else groups == fold + self._first
            for known, level in zip(seen, self._levels(block), strict=True):
                keep &= known[groups, level]
            return keep

        return self._only(chosen)

    def _only(self, chosen: Callable[[Block], Bools]) -> Dataset:
        if self._dealt and (placed := self.dataset.in_place):
            own = self._dealt.weights
            weights = np.where(chosen(self._dealt), np.float32(1) if own is None else own, 0)
            return self.dataset.holding(placed._replace(weights=beside_rows(weights, placed)))

        def read() -> Iterator[Block]:
            pieces = (
                piece
                for block in self._read()
                for piece in block.pieces(max(WINDOW, HELD_CELLS // row_cells(block)))
            )
            return (kept for piece in pieces if len((kept := piece.take(chosen(piece))).X))

        return replace(self.dataset, source=replace(self.dataset.source, read=read))

    def terms(self, fold: int, terms: Terms) -> Terms:
        """As a fit of the training rows has them: the first level among those is the reference."""
        if not self._indicators:
            return terms
        degrees = np.array(terms.degrees, int)
        categories = [c for c in self.dataset.source.columns if c.kind == "category"]
        counts = zip(categories, self._indicators, self._census[1:], self._trained[1:], strict=True)
        for column, span, own, trained in counts:
            seen = trained[fold + self._first] > 0
            if column.reference or own[:, 0].any():  # a formula's product leaves it unnamed
                seen[seen.argmax()] = False
            degrees[span] *= seen[1:]
        return shared_terms(tuple(degrees.tolist()), terms.crossed)


def _count(count: Ints, block: Block, levels: Ints | int) -> None:
    """Add the rows whose weight is not zero to `count` (groups, levels)."""
    cells = np.asarray(block.groups, int) * count.shape[1] + levels
    cells = cells if block.weights is None else cells[block.weights != 0]
    count += np.bincount(cells, minlength=count.size).reshape(count.shape)


def by_label(dataset: Dataset) -> Folds:
    if len(dataset.source.groups) < 2:
        raise DataError(f"folds needs two labels or more, but has only {dataset.source.groups}")
    return Folds(dataset, dataset.source.groups, iter, forward=False)


def forward(dataset: Dataset) -> Folds:
    """The folds of scikit-learn's TimeSeriesSplit. Hosts' rows follow each other in order."""
    lengths = dataset.gather(_length(dataset))
    total, offset = sum(lengths), sum(lengths[: jax.process_index() if len(lengths) > 1 else 0])
    size = total // (FORWARD_FOLDS + 1)
    if not size:
        raise DataError(f"forward folds need {FORWARD_FOLDS + 1} rows or more, not {total}")

    def deal(blocks: Iterator[Block]) -> Iterator[Block]:
        later = total - offset
        for block in blocks:
            behind = (later - 1 - np.arange(len(block.X))) // size
            later -= len(block.X)
            yield block._replace(groups=np.maximum(FORWARD_FOLDS - behind, 0))

    return Folds(dataset, tuple(range(FORWARD_FOLDS)), deal, forward=True)


def shuffled(dataset: Dataset, count: int, seed: int, in_memory: bool) -> Folds:
    """The folds of scikit-learn's shuffled KFold: of all rows, or of each window of a stream."""
    length = _length(dataset) if in_memory else None
    most = max(HELD_CELLS // (dataset.source.inputs + len(dataset.source.targets)), WINDOW)
    _check_count(count, WINDOW if length is None else sum(dataset.gather(length)))

    def deal(blocks: Iterator[Block]) -> Iterator[Block]:
        held, window = ([], length) if length is not None else _first_window(blocks, most)
        if jax.process_count() == 1:  # or other hosts may fill the folds
            _check_count(count, window)
        random, waiting = np.random.RandomState(seed), np.empty(0, np.min_scalar_type(count))
        sizes = window // count + (np.arange(count) < window % count)
        ordered = np.arange(count, dtype=waiting.dtype).repeat(sizes)
        for block in chain(held, blocks):
            windows = np.empty((-((len(waiting) - len(block.X)) // window), window), ordered.dtype)
            for groups in windows:
                groups[random.permutation(window)] = ordered
            groups, waiting = np.split(np.append(waiting, windows), [len(block.X)])
            yield block._replace(groups=groups)

    return Folds(dataset, tuple(range(count)), deal, forward=False)


def _check_count(count: int, rows: int) -> None:
    if 0 < rows < count:  # having no rows at all gets its own error
        raise DataError(f"folds must be at most {rows:,} for these rows, not {count:,}")


def _length(dataset: Dataset) -> int:
    return sum(len(block.X) for block in dataset.blocks())


def _first_window(blocks: Iterator[Block], most: int) -> tuple[list[Block], int]:
    """The blocks that were read to see if a stream has over `most` rows, and its window."""
    held, rows = [], 0
    for block in blocks:
        held.append(block)
        if (rows := rows + len(block.X)) > most:
            return held, WINDOW
    return held, rows
