"""Vectorized selection within groups of rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type SortKeys = Sequence[tuple[str, str]]


def take_first_by_group(rows: pa.Table, group_column: str, group_count: int, sort_keys: SortKeys) -> pa.Table:
    """Return one row for each group: its first in the order of `sort_keys`, or nulls if it has none.

    Args:
        rows: Nulls sort last.
        group_column: Holds integers from 0 to `group_count` - 1.
        group_count: The number of rows to return.
        sort_keys: Pairs of a column name and `ascending` or `descending`.
    """
    order = pc.sort_indices(rows, [(group_column, "ascending"), *sort_keys]).to_numpy()
    groups, first_positions = np.unique(rows[group_column].to_numpy()[order], return_index=True)
    row_indices = np.full(group_count, -1)
    row_indices[groups] = order[first_positions]
    return rows.take(pa.array(row_indices, mask=row_indices < 0))


def flatten_lists(lists: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Return the row index and the value of each list item."""
    return pc.list_parent_indices(lists), pc.list_flatten(lists)


def build_lists(values: pa.Array, lengths: np.ndarray) -> pa.ListArray:
    """Split `values` into consecutive lists of `lengths`."""
    return pa.ListArray.from_arrays(pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32()), values)
