"""Reads a table of numbers, as a spreadsheet or NumPy saves it, with the names of its columns if it has any."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import python_calamine
from numpy.typing import NDArray

MAX_BYTES = 2**30
WORKBOOKS = (".xlsx", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".txt", ".dat", ".npy", *WORKBOOKS)


class Unusable(Exception):
    """Its message goes on from the words "the clip PATH"."""


class Table(NamedTuple):
    rows: NDArray[np.float64]
    header: list[str]


def read_table(path: Path) -> Table:
    try:
        if path.suffix.lower() == ".npy":
            return Table(np.atleast_2d(np.load(path, allow_pickle=False).astype(np.float64)), [])
        return _numbers(_sheet(path) if path.suffix.lower() in WORKBOOKS else _cells(path))
    except UnicodeDecodeError:
        raise Unusable("is not text. Save it as CSV in UTF-8.") from None
    except (ValueError, TypeError, EOFError, csv.Error, python_calamine.CalamineError) as error:
        raise Unusable(f"cannot be read ({error!s:.200}). It must be a table of numbers.") from None


def refuse_a_large_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
            raise Unusable(f"unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}. Split it.")


def _sheet(path: Path) -> Iterator[list[str]]:
    if zipfile.is_zipfile(path):
        refuse_a_large_archive(path)
    workbook = python_calamine.CalamineWorkbook.from_path(path)
    sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names)
    filled = [sheet for sheet in sheets if sheet.height]
    if len(filled) != 1:
        raise Unusable(f"has {len(filled)} sheets with something in them. Save each clip in a file of its own.")
    return ([str(cell) for cell in row] for row in filled[0].iter_rows())


def _cells(path: Path) -> Iterator[list[str]]:
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data))
    # Excel may name the separator in a first line, and NumPy marks its header as a comment.
    lines = [line.strip(" \n\ufeff") for line in io.StringIO(text, newline=None) if not line.startswith("sep=")]
    first = next((at for at, line in enumerate(lines) if line and not line.startswith("# ")), len(lines))
    header = [line[2:] for line in lines[:first] if line][-1:]
    lines = [line for line in lines[first:] if line and not line.startswith("# ")]
    separator = next((mark for mark in ";\t" if lines and mark in lines[-1]), None)
    # Between spaces, a comma is a decimal one.
    separator = separator or (" " if lines and re.search(r"\d +-?\d", lines[-1]) else ",")
    header = [name for line in header for name in re.split(r"\s*[,;\t]\s*|\s+", line)]
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    if header and not any(map(_is_number, header)):
        yield header
    yield from rows


def _numbers(cells: Iterable[Sequence[str]]) -> Table:
    header: list[str] = []
    rows: list[NDArray[np.float64]] = []
    for row in cells:
        row = list(row)
        while row and not row[-1].strip():
            row.pop()
        if row and not rows and _is_header(row):
            # A title may stand above the names, and units below them.
            header = max(header, [name.strip() for name in row], key=len)
        elif row:
            if rows and len(row) != len(rows[0]):
                raise Unusable(
                    f"has {len(row)} numbers in frame {len(rows)}, and {len(rows[0])} before. Mend that row."
                )
            try:
                rows.append(np.array([cell.replace(",", ".") for cell in row], np.float64))
            except ValueError as error:
                raise Unusable(f"cannot be read in frame {len(rows)} ({error!s:.200}). Put a number there.") from None
    table = np.array(rows, ndmin=2)
    return Table(table, header if len(header) == table.shape[1] else [])


def _is_header(row: Sequence[str]) -> bool:
    """pandas heads unnamed columns with their numbers."""
    filled = [cell.removesuffix(".0") for cell in row if cell]
    return not any(map(_is_number, filled)) or filled == [str(number) for number in range(len(filled))]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"(?i)\s*[-+]?(\d*[.,]?\d+(e[-+]?\d+)?|nan|inf)\s*", cell))
