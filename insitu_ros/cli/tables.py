"""Plain-text tables for a terminal."""

import unicodedata
from collections.abc import Sequence

COLUMN_SEPARATOR = "  "
DOUBLE_WIDTH_CLASSES = {"W", "F"}  # Unicode's East Asian wide and fullwidth characters


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], text_column_count: int = 1) -> str:
    """Left-align the first `text_column_count` columns, and right-align the numeric columns after them."""
    text_rows = [[str(cell) for cell in row] for row in (header, *rows)]
    column_widths = [max(map(_compute_display_width, column)) for column in zip(*text_rows, strict=True)]

    def pad_cell(cell: str, column_index: int) -> str:
        padding = " " * (column_widths[column_index] - _compute_display_width(cell))
        return cell + padding if column_index < text_column_count else padding + cell

    lines = [COLUMN_SEPARATOR.join(pad_cell(cell, index) for index, cell in enumerate(row)) for row in text_rows]
    return "\n".join(line.rstrip() for line in lines)


def _compute_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(2 if unicodedata.east_asian_width(character) in DOUBLE_WIDTH_CLASSES else 1 for character in text)
