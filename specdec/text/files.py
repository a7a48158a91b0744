"""From a file to the values of its rows, whatever its format."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.text.values import MAX_ROW_CHARACTERS, check_size, json_fault, parsed

MAX_FILE_BYTES = 1 << 30

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PARQUET = (".parquet", ".pq")
_WRAPPERS = ("data", "rows", "prompts", "examples", "instances", "items", "records", "train")
"""Keys under which an object may hold a file's rows."""
_SEPARATORS = "\x1f,;\t|"
"""The first is in no text, so a single column keeps its commas."""
_HEADER_WITHIN, _HEADER_CHARACTERS = 10, 1 << 16
_GAP = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)


class Record(NamedTuple):
    """A row, from its `line`. `value()` raises for a bad one, which spoils no other."""

    line: int
    value: Callable[[], Any]


def place(path: str | os.PathLike[str], line: int) -> str:
    """Where a row is, for a message."""
    return f"{path}, {'row' if Path(path).suffix.lower() in _PARQUET else 'line'} {line}"


def read_records(path: Path, keys: Collection[str], *, documents: bool) -> Iterator[Record]:
    """The rows of a file.

    Args:
        keys: A row needs one of them.
        documents: Plain text is one row with the key `text`, rather than a row a line.
    """
    suffix = (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()
    if suffix in _PARQUET:
        return _parquet(path)
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _table(text, path, keys)
    if suffix not in (".txt", ".md") or _holds_rows(text, keys, documents):
        return _json(text, path, keys)
    if documents or suffix == ".md":
        return iter([Record(1, lambda: {"text": text})] if text.strip() else [])
    lines = enumerate((line.strip("\ufeff \t\x1a") for line in text.split("\n")), 1)
    return (Record(number, partial(_line, line)) for number, line in lines if line.strip())


def read_text(path: Path) -> str:
    data = _read_bytes(path)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = codecs.decode(data[: error.start], encoding, "replace").count("\n") + 1
        raise SpecdecError(
            f"{path}, line {line}: not valid {error.encoding.upper()};"
            " save the file as JSON, CSV or text in UTF-8, or as .parquet"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path) -> bytes:
    try:
        _check_size(path, path.stat().st_size)
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # pipes and archives have no size to ask for
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SpecdecError(f"cannot read {path}: {cause}") from None
    _check_size(path, len(data))
    return data


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise SpecdecError(f"{path} holds more than the limit of {MAX_FILE_BYTES >> 20} MiB")


def _line(line: str) -> str:
    check_size(len(line))
    return line


def _holds_rows(text: str, keys: Collection[str], documents: bool) -> bool:
    """Whether a text file is JSON, as an editor may have named it, or only starts with a brace."""
    if re.match(r"""[\s[]*\{\s*["']""", text):
        return bool(re.search(rf"""["']({"|".join([*keys, *_WRAPPERS])})["']\s*:""", text))
    return not documents and bool(re.fullmatch(r'\s*\[\s*".*"\s*\]\s*', text, re.DOTALL))


def _json(text: str, path: Path, keys: Collection[str]) -> Iterator[Record]:
    span = _span(text, path, keys)
    sources = enumerate(text.split("\n"), 1) if span is None else _values(text, *span, path)
    for line, source in sources:
        # Joining files that each had a byte order mark leaves marks at the start of lines.
        if source := source.strip("\ufeff \t\x1a"):
            yield Record(line, partial(parsed, source.removesuffix(",")))


def _span(text: str, path: Path, keys: Collection[str]) -> tuple[int, int] | None:
    """Where the rows lie, unless they are one a line."""
    start, end = len(text) - len(text.lstrip()), len(text.rstrip(" \t\n\x1a"))
    if re.match(r'\s*\[(\s*[]["{]|[ \t]*\n)', text):
        if _is_followed(text, start, end):  # each line is a list
            return None
        if text[end - 1] != "]":
            line = text.count("\n", 0, end) + 1
            raise SpecdecError(f"{path}, line {line}: the JSON array has no closing ]")
        return start + 1, end - 1
    first, stop = _value_at(text, start)
    if isinstance(first, dict) and stop == end and not first.keys() & set(keys):
        for found in re.finditer(rf'"({"|".join(_WRAPPERS)})"\s*:\s*(?=\[)', text):
            rows, stop = _value_at(text, found.end())
            if rows is not None and rows == first.get(found[1]):
                return found.end() + 1, stop - 1
    indented = "\n" in text[start:stop] or re.match(r'\s*\{(\s*"\w+"\s*:\s*\[)?[ \t]*\n', text)
    return (start, end) if indented else None


def _is_followed(text: str, start: int, end: int) -> bool:
    """Whether the first line is a whole value, and not the last line."""
    line_end = text.find("\n", start, end)
    return line_end > 0 and _value_at(text[start:line_end], 0)[0] is not None


def _value_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _values(text: str, start: int, end: int, path: Path) -> Iterator[tuple[int, str]]:
    """The line and source of each of a run of values."""
    line, counted = 1, 0
    while (gap := _GAP.match(text, start)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            start = _DECODER.raw_decode(text, counted)[1]
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            raise SpecdecError(f"{path}, line {where}: {json_fault(error)}") from None
        yield line, text[counted:start]


def _table(text: str, path: Path, keys: Collection[str]) -> Iterator[Record]:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = io.StringIO(text)
    top, names, dialect = _header(lines, path, keys)
    if twice := [key for key in keys if names.count(key) > 1]:
        raise SpecdecError(f"{path}, line {top}: two columns are named {twice[0]}")
    reader, line = csv.reader(lines, strict=True, **dialect), top + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line, partial(_cells, names, cells))
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise SpecdecError(f"{path}, line {line}: not valid CSV ({error})") from None


def _header(
    lines: Iterator[str], path: Path, keys: Collection[str]
) -> tuple[int, list[str], dict[str, Any]]:
    """The first line that names a known column, its names, and how it separates them."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN), 1):
        if line.startswith("```"):
            raise SpecdecError(f"{path}, line {number}: take the table out of its code fence")
        for separator in _SEPARATORS:
            (cells,) = csv.reader([line[:_HEADER_CHARACTERS]], delimiter=separator)
            names = [cell.strip().strip('"').lower() for cell in cells]
            if any(key in names for key in keys):
                spaced = f"{separator} " in line
                return number, names, {"delimiter": separator, "skipinitialspace": spaced}
    raise SpecdecError(f"{path} needs a header that names one of the columns {', '.join(keys)}")


def _cells(names: list[str], cells: list[str]) -> dict[str, str]:
    if any(map(str.strip, cells[len(names) :])):
        raise SpecdecError(
            f"the row has {len(cells)} cells for {len(names)} columns;"
            " put quotes around text that holds the separator"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()}


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # it is slow to import

    count = size = 0
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(_read_bytes(path)))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_size(path, sum(group.total_byte_size for group in groups))
        for batch in file.iter_batches(batch_size=64):
            _check_size(path, size := size + batch.nbytes)  # repeated values are stored once
            for row in batch.to_pylist():
                named = {name.strip().lower(): value for name, value in row.items()}
                yield Record(count := count + 1, partial(_without_nulls, named))
    except (pyarrow.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())[:200]
        raise SpecdecError(f"cannot read {path} as Parquet: {cause}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
