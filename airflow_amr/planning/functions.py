"""Turns Python functions into programs and side files, which are all that the runtime knows.

A function's snapshot holds all of the user's code and values that it refers to. Its bytes are the same in every
process.
"""

import dis
import functools
import importlib
import inspect
import io
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle
import msgspec
from msgspec.structs import replace

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import OWN_PYTHON, Program, Recipe, Request, SideFile
from airflow_amr.planning.credentials import is_credential
from airflow_amr.runtime.functions.protocol import VERSION, FunctionConfig, cached, file_names, pass_through
from airflow_amr.storage.filesystems import Storage, is_local

Function: TypeAlias = Callable[..., Any]
Functions: TypeAlias = Mapping[str, Function]
"""By role: `mapper`, `combiner` or `reducer`."""

_PREFIX = "py:"

_CACHED_FUNCTION = type(functools.cache(len))
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_SHORTEST_CREDENTIAL = 8  # a shorter text under such a name is more likely a setting, as in END_TOKEN = "</s>"


def function_options(functions: Functions) -> list[str]:
    """Words that hold these functions' places in a command."""
    return [word for role in functions for word in (f"-{role}", f"{_PREFIX}function")]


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
        if program.argv and program.argv[0].startswith(_PREFIX)
    }
    if not functions:
        return request

    roles = list(programs)
    if recipe.reducers and not recipe.reducer.argv and roles[-2] in functions:
        functions["reducer"] = pass_through
    files = list(request.side_files)
    for role, function in functions.items():
        name = _name(function)
        config = _config(storage, request, role, roles, functions)
        _check_signature(function, f"The {role} {name}", config.batch)
        contents = msgspec.json.encode(config), snapshot(function, f"The {role} {name}")
        files += [SideFile("", link, content=content) for link, content in zip(file_names(role), contents, strict=True)]
        argv, is_last = (OWN_PYTHON, "-m", "airflow_amr.runtime.functions", role, name), role == roles[-1]
        # The last stage prints finished lines: all key, and no separator to add.
        separator, variables = config.pair_separator, programs[role].variables
        program = Program(argv, separator, separator, 0 if is_last else 1, variables)
        recipe = replace(recipe, **{role: program}, part_separator=b"" if is_last else recipe.part_separator)
    warnings = request.warnings
    if "mapper" in functions and "delimiter" in recipe.input_format.options:
        warnings += ("A mapper function takes lines, so a record that holds line breaks reaches it a line at a time.",)
    return replace(request, recipe=recipe, side_files=tuple(files), warnings=warnings)


def _config(storage: Storage, request: Request, role: str, roles: list[str], functions: Functions) -> FunctionConfig:
    recipe, place = request.recipe, roles.index(role)
    config = FunctionConfig(
        VERSION,
        batch=_is_batch(functions[role]),
        typed_keys=len(functions) == len(roles),
        typed_input=place > 0 and roles[place - 1] in functions,
        output="text" if role == roles[-1] else "function" if roles[place + 1] in functions else "command",
        part_separator=recipe.part_separator or b"\t",
    )
    if role == roles[-1] and recipe.output_format.name == "parquet":
        config = replace(config, output="parquet", columns=_output_columns(recipe))
    if role == "mapper" and recipe.input_format.name == "parquet":
        return replace(config, schemas=_input_schemas(storage, request))
    if role == "mapper":
        return replace(config, key_separator=os.fsencode(recipe.input_format.options.get("key_separator", "")))
    return config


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
    module, _, name = argv[0].removeprefix(_PREFIX).partition(":")
    if len(argv) > 1 or not module or not name or "/" in module:
        raise UsageError(
            f"-{role} is {' '.join(argv)}. Name a function as {_PREFIX}module:function, with no arguments."
        )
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
        takes = (
            "one argument, a table"
            if is_batch
            else "two arguments, a key and a value or values (or one table, with the @batch decorator)"
        )
        raise UsageError(f"{subject} must be a function that takes {takes}.") from None


def snapshot(function: Callable[..., Any], subject: str) -> bytes:
    """`subject` names the function in errors. Installed libraries are only referred to."""
    stream = io.BytesIO()
    with ExitStack() as cleanup:
        try:
            _Pickler(stream, subject, cleanup).dump(function)
        except UsageError:
            raise
        except Exception as error:  # each object's own way of being pickled may raise anything
            raise UsageError(
                f"{subject} uses a value that cannot be sent to workers ({error}). "
                "Create files, locks and connections inside the function."
            ) from error
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, subject: str, cleanup: ExitStack) -> None:
        super().__init__(stream)
        self._subject, self._cleanup = subject, cleanup
        self._texts: dict[tuple[type, str | bytes], str | bytes] = {}

    def persistent_id(self, value: Any) -> Any:
        """A set's order, and which equal strings or tuples are one object, vary between processes. Leave both out."""
        kind = type(value)
        if kind in (str, bytes):
            return self._texts.setdefault((kind, value), value)
        if kind in (set, frozenset):
            return [kind, *sorted(value, key=repr)]
        return [kind, *value] if kind is tuple else None

    def reducer_override(self, value: Any) -> Any:
        self._refuse_airflow(value, getattr(value, "__name__", "") if callable(value) else "")
        module = sys.modules.get(_module_name(value))
        is_own = module is None or _is_users(module)
        if module and is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        if isinstance(value, _CACHED_FUNCTION) and is_own:
            return cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, FunctionType) and is_own:
            self._check_names_in(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and is_own and reduced is not NotImplemented and len(reduced) > 2:
            make, (*arguments, _, extra), *rest = reduced  # the one left out is a random id for the class
            return make, (*arguments, None, extra), *rest
        return reduced

    def _check_names_in(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for step in _instructions(function.__code__):
            if step.opname == "IMPORT_NAME" and _is_airflow(step.argval):
                self._refuse(f"imports {step.argval}")
            elif step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                self._check_named(function.__globals__[step.argval], step.argval)
            elif step.opname == "LOAD_DEREF" and step.argval in cells:
                self._check_named(cells[step.argval].cell_contents, step.argval)

    def _check_named(self, value: Any, name: str) -> None:
        self._refuse_airflow(value, name)
        if isinstance(value, str | bytes) and len(value) >= _SHORTEST_CREDENTIAL and is_credential(name):
            raise UsageError(
                f"{self._subject} uses {name}, which looks like a credential and would be stored with its code. "
                "Pass it in an environment variable of the job, under that name. If it is not a secret, rename it."
            )

    def _refuse_airflow(self, value: Any, name: str) -> None:
        if _is_airflow(module := _module_name(value)) or _is_airflow(module := type(value).__module__):
            self._refuse(f"uses {name or 'a ' + type(value).__name__}, from {module}")

    def _refuse(self, what: str) -> None:
        raise UsageError(
            f"{self._subject} {what}, and workers do not have Airflow. "
            "Pass the value that it needs in an environment variable of the job, which may be a template."
        )


def _module_name(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type | FunctionType | _CACHED_FUNCTION) else type(value)).__module__)


def _is_airflow(module: str) -> bool:
    return module.partition(".")[0] == "airflow"


def _is_users(module: ModuleType) -> bool:
    """Whether it is source that is neither installed, nor Python's, nor ours."""
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if not file or module.__name__.partition(".")[0] in ("airflow_amr", "cloudpickle"):
        return False
    path = Path(file)
    is_installed = path.is_relative_to(sysconfig.get_path("stdlib")) or not _LIBRARY_FOLDERS.isdisjoint(path.parts)
    return path.suffix in (".py", "") and not is_installed


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
