"""Stream rows through the loaders of ``datasets``, which also decompress.

The loaders' classes are used directly, since ``load_dataset("csv", ...)`` reports each use over the
network. JSON goes through the text loader: the JSON loader fits one Arrow schema to a file, which
turns the string "2024-05-01" into a timestamp.
"""

import contextlib
import csv
import importlib
import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_posenc.checks import PathLike
from hf_posenc.data.files import PLAIN_TEXT, find_files, format_of
from hf_posenc.errors import InputError

Row = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its values under lower-case names."""
DOCUMENT_CHARACTERS = 2**24
"""A longer text file is read as several documents, each of which ends with a line."""
_ENCODING = "utf-8-sig"
_BATCH = 64
_NOT_SPACE = re.compile(r"\S")


def rows(source: PathLike) -> Iterator[Row]:
    """Yield the rows of a source, and read no further than is asked for.

    Args:
        source: A file, a folder, a glob pattern, or a dataset as ``name[:config[:split]]``.

    Raises:
        InputError: The source is missing, or a file cannot be read.
    """
    files = find_files(str(source))
    found = _hub(str(source)) if files is None else itertools.chain.from_iterable(map(_file, files))
    for where, row in found:
        yield (
            where,
            lower_case_keys(row if not isinstance(row, str | list) else {"text": row}, where),
        )


def lower_case_keys(row: Any, where: str) -> dict[str, Any]:
    """Return a JSON object with its keys stripped and in lower case."""
    if not isinstance(row, dict):
        raise InputError(f"{where}: expected an object or a string; got {row!r}")
    named = {str(key).strip().lower(): value for key, value in row.items()}
    if len(named) < len(row):
        raise InputError(f"{where} has names that differ only in letter case: {', '.join(row)}")
    return named


def _file(path: Path) -> Iterator[tuple[str, Any]]:
    suffix = format_of(path)
    if suffix in PLAIN_TEXT:
        return _plain_text(path)
    if suffix in (".csv", ".tsv"):
        return _csv(path)
    if suffix in (".parquet", ".arrow"):
        options = {"batch_size": _BATCH} if suffix == ".parquet" else {}
        found = enumerate(_loaded(suffix[1:], path, **options), 1)
        return ((f"{path}, row {number}", _without_nulls(row)) for number, row in found)
    return _json(path) if suffix == ".json" else _json_lines(path)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Make one message of the errors that each format and each compression has of its own."""
    from datasets import logging

    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    except MemoryError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{what}: it is not UTF-8 text. Save it as UTF-8.") from error
    except Exception as error:
        raise InputError(f"{what}: {str(error).strip().partition(chr(10))[0]}") from error
    finally:
        logging.set_verbosity(level)


def _streamed(dataset: Any, what: str) -> Iterator[dict[str, Any]]:
    batches = dataset.iter(_BATCH)
    while True:
        with _explained(what):
            batch = next(batches, None)
        if batch is None:
            return
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _loaded(loader: str, path: Path, **options: Any) -> Iterator[dict[str, Any]]:
    from datasets.data_files import DataFilesDict, DataFilesList

    module = importlib.import_module(f"datasets.packaged_modules.{loader}.{loader}")
    # Given a plain string, datasets would take the brackets in a file's name for a pattern.
    files = DataFilesDict(train=DataFilesList([str(path.absolute())], [()]))
    with _explained(what := f"Cannot read {path}"), tempfile.TemporaryDirectory() as unused:
        builder = getattr(module, loader.title())(cache_dir=unused, data_files=files, **options)
        dataset = builder.as_streaming_dataset("train")
    return _streamed(dataset, what)


def _lines(path: Path) -> Iterator[str]:
    options = {"encoding": _ENCODING, "keep_linebreaks": True, "chunksize": 2**20}
    return (row["text"] for row in _loaded("text", path, **options))


def _plain_text(path: Path) -> Iterator[tuple[str, str]]:
    lines, size = [], 0
    for line in _lines(path):
        lines.append(line)
        if (size := size + len(line)) >= DOCUMENT_CHARACTERS:
            yield str(path), "".join(lines)
            lines, size = [], 0
    yield str(path), "".join(lines)


def _json_values(text: str, where: str) -> Iterator[Any]:
    """Yield the JSON values that follow one another in a text."""
    decoder, at = json.JSONDecoder(), 0
    while following := _NOT_SPACE.search(text, at):
        try:
            value, at = decoder.raw_decode(text, following.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON: {error}") from error
        yield value


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path), 1):
        for value in _json_values(line, f"{path}, line {number},"):
            yield f"{path}, line {number}", value


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """Read a list of rows, one row, a row a line as datasets writes, or pandas' columns."""
    try:
        json.loads(next((line for line in _lines(path) if line.strip()), ""))
        values = (value for _, value in _json_lines(path))
    except (json.JSONDecodeError, RecursionError):
        values = (value for value in _json_values("".join(_lines(path)), str(path)))
    found = (row for v in values for row in (v if isinstance(v, list) else _from_columns(v)))
    return ((f"{path}, entry {number}", row) for number, row in enumerate(found, 1))


def _from_columns(data: Any) -> list[Any]:
    columns = list(data.values()) if isinstance(data, dict) else []
    if columns and all(isinstance(c, dict) and all(map(str.isdigit, c)) for c in columns):
        return [{name: column.get(row) for name, column in data.items()} for row in columns[0]]
    return [data]


def _csv(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    from datasets import Features, Value

    if not (first := next((line for line in _lines(path) if line.strip()), "")):
        return
    # Spreadsheets in many countries write semicolons, and the headings show which is in use.
    mark = max(",;\t", key=first.count)
    with _explained(f"Cannot read {path}"):
        width = len(next(csv.reader([first], delimiter=mark)))
    # pandas would drop a field beyond the last column at some rows, so a spare column takes it.
    names = [str(number) for number in range(width + 1)]
    strings = Features(dict.fromkeys(names, Value("string")))
    options = {"sep": mark, "header": None, "names": names, "na_filter": False, "chunksize": 1024}
    # Only pandas' Python engine tells a missing field from an empty one.
    csv.field_size_limit(2**31 - 1)
    found = _loaded("csv", path, features=strings, encoding=_ENCODING, engine="python", **options)
    table = ([field for field in row.values() if field is not None] for row in found)
    filled = (fields for fields in table if any(map(str.strip, fields)))
    header = next(filled, [])
    for number, fields in enumerate(filled, 2):
        if len(fields) < width or "".join(fields[width:]).strip():
            raise InputError(
                f"{path}, row {number}, has {'fewer' if len(fields) < width else 'more'} fields "
                f"than its {width} headings. Put text that holds commas or line breaks in quotes."
            )
        yield f"{path}, row {number}", dict(zip(header, fields[:width], strict=True))


def _hub(source: str) -> Iterator[tuple[str, Any]]:
    import datasets

    name, config, split = [*source.split(":", 2), "", ""][:3]
    with _explained(f"{source} is no file or folder, nor a dataset that loads"):
        stream = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
    for number, row in enumerate(_streamed(stream, f"Cannot read {source}"), 1):
        yield f"{source}, row {number}", _without_nulls(row)


def _without_nulls(value: Any, *, nested: bool = False) -> Any:
    """Drop the nulls with which Arrow gives all objects of a column the same keys."""
    if isinstance(value, dict):
        kept = ((key, v) for key, v in value.items() if v is not None or not nested)
        return {key: _without_nulls(v, nested=True) for key, v in kept}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item, nested=True) for item in value]
    return value
