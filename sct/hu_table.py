"""A calibration curve from HU to stopping power or electron density, relative to water."""

import csv
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sct.errors import InputError, about

MOST_BYTES = 2**20
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
NUMERIC_START = re.compile(r"[-+(]?\d")
NUMERIC_TEXT = re.compile(r"[-+(]?\d[\d.,;:\s]*\)?")
# 1,500 HU is one and a half, or fifteen hundred.
GROUPED = re.compile(r"[-+]?[1-9][.,]\d{3}")
# A measured curve may dip a little between inserts of like HU.
MOST_DIP = 0.1
Row = tuple[int, list[str]]  # its line, and the cells that hold anything


@dataclass(frozen=True)
class HuTable:
    hu: tuple[float, ...]
    ratios: tuple[float, ...]
    name: str

    def ratio(self, hu: np.ndarray) -> np.ndarray:
        """Linear between the points, and constant beyond them."""
        return np.interp(hu, self.hu, self.ratios).astype(np.float32)


GENERIC = HuTable((-1000, 0, 100, 3071), (0, 1, 1.08, 2.65), "a generic curve, for no real scanner")


def read_hu_table(path: Path) -> HuTable:
    """A CSV of HU and ratio, with any title, headings, empty rows and names of materials."""
    with about(path):
        if not path.is_file() or path.stat().st_size > MOST_BYTES:
            raise InputError("no such file, or larger than the limit of 1 MB")
        lines = path.read_text("utf-8-sig", errors="replace").replace("\u2212", "-").splitlines()
        if any("\0" in line for line in lines):
            raise InputError("is a workbook or UTF-16 text; save it as CSV UTF-8")
        try:
            readings = [_rows(lines, delimiter) for delimiter in ";\t,"]
        except csv.Error as error:
            raise InputError(f"is no CSV: {error}") from error
        rows = max(readings, key=lambda rows: sum(len(_numbers(row)) == 2 for row in rows))
        # Above the first row that has two numbers stand the title and the headings.
        first = next((n for n, row in enumerate(rows) if len(_numbers(row)) > 1), len(rows))
        begun = next((n for n, row in enumerate(rows[:first]) if _is_broken(row)), first)
        previous = max((n for n, row in enumerate(rows[:first]) if row[1]), default=first)
        if begun == first < len(rows) and _is_malformed_point(rows[previous], rows[first]):
            begun = previous
        rows = [row for row in rows[begun:] if _has_digits(row)]
        # No ratio is negative, and the HU of air is.
        swapped = any(cell.startswith("-") for row in rows for cell in _numbers(row)[1:])
        swapped &= not any(cell.startswith("-") for row in rows for cell in _numbers(row)[:1])
        return _checked([_point(row, swapped) for row in rows], path.name)


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    rows = enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1)
    return [(line, [cell.strip() for cell in cells if cell.strip()]) for line, cells in rows]


def _numbers(row: Row) -> list[str]:
    return [cell for cell in row[1] if NUMBER.fullmatch(cell)]


def _has_digits(row: Row) -> bool:
    """A note under the table has words, and a damaged point has not."""
    return bool(_numbers(row)) or any(re.match(r"[-+(]?\d", cell) for cell in row[1])


def _is_broken(row: Row) -> bool:
    """The first point, whose HU is negative, with something amiss."""
    return any(re.match(r"[-(]\d", cell) for cell in row[1])


def _is_malformed_point(row: Row, first_point: Row) -> bool:
    """Whether `row`, directly above `first_point`, is a point with a mistyped or missing number."""
    cells = row[1]
    if len(cells) == len(first_point[1]):
        # A heading has words in the numeric columns, even if they begin with a digit.
        numeric = [
            cell
            for cell, other in zip(cells, first_point[1], strict=True)
            if NUMBER.fullmatch(other)
        ]
        return any(NUMBER.fullmatch(cell) for cell in numeric) or all(
            map(NUMERIC_START.match, numeric)
        )
    return len(cells) < len(first_point[1]) and any(map(NUMERIC_TEXT.fullmatch, cells))


def _point(row: Row, swapped: bool) -> tuple[float, float]:
    if len(numbers := _numbers(row)[:: -1 if swapped else 1]) != 2:
        raise InputError(f"line {row[0]} must hold two numbers, HU and the ratio: {row[1]}")
    if GROUPED.fullmatch(numbers[0]):
        raise InputError(f"line {row[0]}: write the HU {numbers[0]} with no thousands separator")
    hu, ratio = (float(number.replace(",", ".")) for number in numbers)
    return hu, ratio


def _checked(points: list[tuple[float, float]], name: str) -> HuTable:
    if len(points := sorted(set(points))) < 3 or not np.isfinite(points).all():
        raise InputError("needs at least three rows of HU and a ratio to water")
    hu, ratios = zip(*points, strict=True)
    table = HuTable(hu, ratios, name)
    air, water = table.ratio(np.array([-1000, 0]))
    if not (0 <= air < 0.1 and 0.9 < water < 1.1):
        raise InputError(
            f"gives {air:.3g} for air and {water:.3g} for water, not about 0 and 1; it must begin "
            "at -1000 HU, and hold ratios to water"
        )
    for low, high in itertools.pairwise(points):
        if low[0] == high[0] or high[1] < low[1] - MOST_DIP:
            raise InputError(f"the ratio falls, or has two values, at {high[0]:g} HU")
    return table
