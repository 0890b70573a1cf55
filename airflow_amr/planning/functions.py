"""Turns Python functions into programs and side files, which are all that the runtime knows."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import OWN_PYTHON, Program, Recipe, Request, SideFile
from airflow_amr.runtime.functions.wiring import VERSION, Wiring, file_names, pass_through
from airflow_amr.storage.filesystems import Storage, is_local

Function: TypeAlias = Callable[..., Any]
Functions: TypeAlias = Mapping[str, Function]
"""By role: `mapper`, `combiner` or `reducer`."""

PREFIX = "py:"


def function_options(functions: Functions) -> list[str]:
    """Words that hold these functions' places in a command."""
    return [word for role in functions for word in (f"-{role}", f"{PREFIX}function")]


def with_functions(storage: Storage, request: Request, given: Functions, folder: str) -> Request:
    """Put in each function that is `given`, or that a command names as `py:module:function`, shipped or in `folder`."""
    recipe = request.recipe
    shipped = [file.url.rpartition("/")[0] for file in request.side_files if is_local(file.url)]
    programs = {"mapper": recipe.mapper}
    if recipe.reducers:
        programs |= ({"combiner": recipe.combiner} if recipe.combiner else {}) | {"reducer": recipe.reducer}
    functions = {
        role: given[role] if role in given else _import(role, program.argv, folder, shipped)
        for role, program in programs.items()
        if program.argv and program.argv[0].startswith(PREFIX)
    }
    if not functions:
        return request
    from airflow_amr.planning.functions_snapshot import snapshot

    roles = list(programs)
    if recipe.reducers and not recipe.reducer.argv and roles[-2] in functions:
        functions["reducer"] = pass_through
    files = list(request.side_files)
    for role, function in functions.items():
        name = _name(function)
        wiring = _wiring(storage, request, role, roles, functions)
        _check_signature(function, f"The {role} {name}", wiring.batch)
        contents = msgspec.json.encode(wiring), snapshot(function, f"The {role} {name}")
        files += [SideFile("", link, content=content) for link, content in zip(file_names(role), contents, strict=True)]
        argv, is_last = (OWN_PYTHON, "-m", "airflow_amr.runtime.functions", role, name), role == roles[-1]
        # The last stage prints finished lines: all key, and no separator to add.
        separator, variables = wiring.pair_separator, programs[role].variables
        program = Program(argv, separator, separator, 0 if is_last else 1, variables)
        recipe = replace(recipe, **{role: program}, part_separator=b"" if is_last else recipe.part_separator)
    warnings = request.warnings
    if "mapper" in functions and "delimiter" in recipe.input_format.options:
        warnings += ("A mapper function takes lines, so a record that holds line breaks reaches it a line at a time.",)
    return replace(request, recipe=recipe, side_files=tuple(files), warnings=warnings)


def _wiring(storage: Storage, request: Request, role: str, roles: list[str], functions: Functions) -> Wiring:
    recipe, place = request.recipe, roles.index(role)
    wiring = Wiring(
        VERSION,
        batch=_is_batch(functions[role]),
        typed_keys=len(functions) == len(roles),
        typed_input=place > 0 and roles[place - 1] in functions,
        output="text" if role == roles[-1] else "function" if roles[place + 1] in functions else "command",
        part_separator=recipe.part_separator or b"\t",
    )
    if role == roles[-1] and recipe.output_format.name == "parquet":
        wiring = replace(wiring, output="parquet", columns=_output_columns(recipe))
    if role == "mapper" and recipe.input_format.name == "parquet":
        return replace(wiring, schemas=_input_schemas(storage, request))
    if role == "mapper":
        return replace(wiring, key_separator=os.fsencode(recipe.input_format.options.get("key_separator", "")))
    return wiring


def _output_columns(recipe: Recipe) -> tuple[str, ...]:
    from airflow_amr.storage.formats.parquet import ParquetOutput

    schema = ParquetOutput(recipe.output_format.options).schema
    return tuple(schema.names) if schema else ()


def _input_schemas(storage: Storage, request: Request) -> dict[str, bytes]:
    """Read now, because a confined replay may not reach the file."""
    from airflow_amr.planning.splits import plan_splits
    from airflow_amr.storage.formats.parquet import ParquetInput

    reader = ParquetInput(request.recipe.input_format.options)
    reader.storage = storage
    urls = sorted({split.file.url for split in plan_splits(storage, request)})
    schemas = {url: reader.schema(url).serialize().to_pybytes() for url in urls}
    return {"": schemas[urls[0]]} if len(set(schemas.values())) == 1 else schemas


def _import(role: str, argv: tuple[str, ...], folder: str, shipped: list[str]) -> Function:
    module, _, name = argv[0].removeprefix(PREFIX).partition(":")
    if len(argv) > 1 or not module or not name or "/" in module:
        raise UsageError(f"-{role} is {' '.join(argv)}. Name a function as {PREFIX}module:function, with no arguments.")
    before, sys.path = sys.path, [folder, *shipped, *sys.path]
    try:
        found: Any = importlib.import_module(module.removesuffix(".py"))
        function: Function = functools.reduce(getattr, name.split("."), found)
    except Exception as error:  # importing runs the user's code
        raise UsageError(
            f"Cannot load the {role} {argv[0]} from {folder} or Python's path: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path = before
    return function


def _name(function: Function) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _is_batch(function: Function) -> bool:
    return hasattr(function, "amr_batch") or (isinstance(function, functools.partial) and _is_batch(function.func))


def _check_signature(function: Function, subject: str, is_batch: bool) -> None:
    try:
        inspect.signature(function).bind(*range(1 if is_batch else 2))
    except (TypeError, ValueError):
        takes = "one argument, a table" if is_batch else "two arguments, a key and a value or values (or be a @batch)"
        raise UsageError(f"{subject} must be a function that takes {takes}.") from None
