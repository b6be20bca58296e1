"""The column-oriented JSON form of the report's tables. data.js decodes it."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type EncodedColumn = list[Any] | dict[str, list[Any]]
type EncodedTable = dict[str, EncodedColumn]

# A string column is dictionary-encoded if its values occur at least this often on average.
_MIN_REPETITIONS = 2


def encode_table(table: pa.Table) -> EncodedTable:
    """Return the `EncodedTable` of data.js. Repeated strings are stored once, so a large report opens quickly."""
    return {name: _encode_column(table[name]) for name in table.column_names}


def join_lists(column: pa.ChunkedArray | pa.Array, separator: str) -> pa.Array:
    """Join each list's elements as text, without a Python object for each. A null list gives an empty string."""
    lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    # Formatting a float is slow, and coordinates repeat, so each distinct element is formatted once.
    elements = lists.flatten().dictionary_encode()
    texts = elements.dictionary.cast(pa.string()).take(elements.indices)
    offsets = np.cumulative_sum(lists.value_lengths().fill_null(0).to_numpy(), include_initial=True)
    return pc.binary_join(pa.ListArray.from_arrays(offsets.astype(np.int32), texts), separator)


def _encode_column(column: pa.ChunkedArray) -> EncodedColumn:
    if pa.types.is_float32(column.type):
        # The shortest decimal that identifies the value preserves the exact order.
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_boolean(column.type):
        column = column.fill_null(False).cast(pa.int8())
    elif pa.types.is_date(column.type):
        column = column.cast(pa.string())

    if pa.types.is_string(column.type):
        column = column.fill_null("")
        encoded = column.combine_chunks().dictionary_encode()
        if _MIN_REPETITIONS * len(encoded.dictionary) <= len(column):
            return {"values": encoded.dictionary.to_pylist(), "indices": encoded.indices.to_numpy().tolist()}
    return list(column.to_pylist())
