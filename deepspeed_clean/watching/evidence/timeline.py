"""The record for the plot. When it is full, neighbouring points are joined."""

from ...reports import Point

_MOST_POINTS = 512

Row = tuple[int, ...]  # The fields of a `Point`.


class Timeline:
    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._stride = 1
        self._count = 0

    def add(self, row: Row) -> None:
        if self._count % self._stride:
            self._rows[-1] = _highest(self._rows[-1], row)
        else:
            if len(self._rows) == _MOST_POINTS:
                self._rows = list(map(_highest, self._rows[::2], self._rows[1::2]))
                self._stride *= 2
            self._rows.append(row)
        self._count += 1

    def points(self) -> tuple[Point, ...]:
        return tuple(Point(**dict(zip(Point.model_fields, row, strict=True))) for row in self._rows)


def _highest(first: Row, second: Row) -> Row:
    return tuple(map(max, first, second))
