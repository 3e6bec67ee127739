"""The rows of a model's input or output, held by column."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tracebench.capsule.format.cells import Cells, listed

ContainerForm = dict[str, Any]
"""How rows fit together: the `kind` of their container, the `dtypes` of its columns, and more for some kinds."""
Shape = Literal["cell", "list", "dict"]
"""What one row is: the cell of the only column, or all columns' cells as a list, or as a dict by their names."""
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
    """By the place of a column that has categories, each cell's place among them."""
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
