"""What a DAG file imports to write a function on Arrow batches. It imports nothing heavy."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def batch(function: Function) -> Function:
    """Mark a mapper, combiner or reducer that takes a `pyarrow.Table` and returns one, or a dict of columns.

    The result's `source_row` column names the input row that each output row came from. Of its other columns, the first
    is the key and the rest are the value.
    """
    vars(function)["amr_batch"] = True
    return function
