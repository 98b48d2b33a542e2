"""Reads Parquet files and Hugging Face data sets, which both hold Arrow tables.

pyarrow is imported only when it is needed, because every command loads this package.
"""

import decimal
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trainwright import ConfigError
from trainwright_dataset import hub
from trainwright_dataset.columns import Columns, describe_missing_column
from trainwright_dataset.source import Record, RecordSource
from trainwright_dataset.values import NUMBERS_AS_WRITTEN, Number, float_as_written

_BATCH_ROWS = 1024


class ArrowSource(RecordSource):
    """Yields the rows of a Parquet file or of a data set's split. Columns that the task does not use are not read."""

    def __init__(self, location: str, columns: Columns) -> None:
        super().__init__(location)
        self._columns = columns

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        records = self._read_data_set() if hub.parse_location(self.location) else self._read_parquet()
        return enumerate(records, 1)

    def _read_data_set(self) -> Iterator[Record]:
        data_set = hub.load(self.location)
        names = data_set.column_names
        batches = data_set.select_columns(self._select(names)).with_format("arrow").iter(_BATCH_ROWS)
        return _records(batches, names, data_set.features.to_dict())

    def _read_parquet(self) -> Iterator[Record]:
        import pyarrow
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(self.location) as file:
                schema = file.schema_arrow
                # The datasets library stores its features, with the names of the classes, in the files that it writes.
                stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
                batches = file.iter_batches(_BATCH_ROWS, columns=self._select(schema.names))
                yield from _records(batches, schema.names, stored.get("info", {}).get("features", {}))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            advice = "If it was downloaded, or is kept in Git LFS, fetch it again"
            raise ConfigError(f"{self.location}: it cannot be read as Parquet ({error}). {advice}") from None

    def _select(self, names: Sequence[str]) -> list[str]:
        absent = self._columns.absent_from(names)
        # Only the rows show whether the prompt's column holds conversations, which need no column of answers.
        if absent and not (self._columns.chat_may_answer and absent == [self._columns.answer]):
            raise ConfigError(f"{self.location}: {describe_missing_column(absent[0], dict.fromkeys(names))}")
        return [name for name in names if self._columns.is_needed(name)]


def _records(batches: Iterable[Any], names: Sequence[str], features: dict[str, Any]) -> Iterator[Record]:
    """Yield each row. Columns that were not read are null, so that an error can still list them."""
    blank = dict.fromkeys(names)
    for batch in batches:
        columns = {name: _read_column(batch[name], features.get(name)) for name in batch.schema.names}
        for cells in zip(*columns.values(), strict=True):
            yield blank | dict(zip(columns, cells, strict=True))


def _read_column(column: Any, feature: Any) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):
        # Arrow writes a 32-bit 0.1 as "0.1", and Python would write it as 0.10000000149011612.
        return [text and float_as_written(text) for text in column.cast(pyarrow.string()).to_pylist()]
    return [_decode(value, feature) for value in column.to_pylist(maps_as_pydicts="lossy")]


def _decode(value: Any, feature: Any) -> Any:
    """Give numbers their usual spelling, and replace class ids by names. `feature` is from `Features.to_dict`."""
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    feature = feature or {}
    if isinstance(value, list):
        return [_decode(element, feature.get("feature")) for element in value]
    if isinstance(value, dict):
        if feature.get("_type") == "Sequence":  # Older versions stored a sequence of objects as an object of lists.
            feature = {key: [child] for key, child in feature["feature"].items()}
        return {key: _decode(child, feature.get(key)) for key, child in value.items()}
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        names = feature.get("names", ())
        if value < 0:  # Data sets mark a row without a label with -1.
            return None
        return names[value] if value < len(names) else value
    if isinstance(value, str) and feature.get("_type") == "Json":
        return json.loads(value, **NUMBERS_AS_WRITTEN)
    if isinstance(value, float):
        return float_as_written(repr(value))
    if isinstance(value, decimal.Decimal):
        return Number(f"{value:f}")
    return value
