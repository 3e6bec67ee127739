"""The rows of a model's input or output, held by column."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tracebench.capsule.format.cells import Cells, listed

ContainerForm = dict[str, Any]
"""How to rebuild a container from its rows: its `kind`, its columns' `dtypes`, and more for some kinds."""
Shape = Literal["cell", "list", "dict"]
"""The type of one row: the only column's cell, a list of all columns' cells, or a dict of them by column name."""
WHOLE: ContainerForm = {"kind": "whole"}


@dataclass
class Table:
    """Rows held by column, since making an object for each row costs more than most predictions."""

    size: int
    columns: list[Cells]
    form: ContainerForm = field(default_factory=lambda: {"kind": "list"})
    shape: Shape = "cell"
    names: list[Any] = field(default_factory=list)
    codes: dict[int, list[int]] = field(default_factory=dict)
    """The category codes of each categorical column, by the column's index."""
    labels: Cells | None = None
    """A pandas index's labels, unless they are an unnamed 0, 1, 2. They may name people, so each goes with its row."""

    @classmethod
    def of(cls, rows: list[Any]) -> "Table":
        return cls(len(rows), [rows])

    def as_column(self) -> Cells:
        return self.columns[0] if self.shape == "cell" else self.rows()

    def rows(self) -> list[Any]:
        if self.shape == "cell":
            return listed(self.columns[0])
        cells = zip(*map(listed, self.columns), strict=True) if self.columns else [()] * self.size
        if self.shape == "list":
            return list(map(list, cells))
        return [dict(zip(self.names, row, strict=True)) for row in cells]
