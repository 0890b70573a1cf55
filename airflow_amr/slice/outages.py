"""Keeps a storage failure from reading as anything else."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_amr.model.errors import OutageError, UsageError


@contextmanager
def storage_outages() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UsageError.of_denial(error) from error
    except NotADirectoryError as error:
        raise UsageError(f"{error.filename} cannot be used: a part of that path is a file, not a folder.") from error
    except OSError as error:
        raise OutageError(f"Storage failed: {error}. Nothing is lost; try again when it is mended.") from error
