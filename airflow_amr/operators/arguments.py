"""An operator's arguments: spelt as a Hadoop Streaming command for the one parser, or read as an audit's policy."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator

from airflow_amr.model.errors import UsageError
from airflow_amr.model.verdict import Policy, ReplayMode, replay_modes
from airflow_amr.planning.credentials import Credentials
from airflow_amr.planning.options import Options, program_words, shell_words, without_launcher

_OPTIONS = {
    "output_path": "-output",
    "mapper": "-mapper",
    "combiner": "-combiner",
    "reducer": "-reducer",
    "num_reducers": "-numReduceTasks",
    "partitioner": "-partitioner",
    "input_format": "-inputformat",
    "output_format": "-outputformat",
}
_PROPERTIES = {"num_maps": "mapreduce.job.maps", "group_fields": "amr.reduce.group.fields"}
_PAIRS = {"properties": "-D", "env": "-cmdenv", "secrets": "-cmdenv"}
ARGUMENTS = ("streaming_args", "input_paths", "files", "archives", *_OPTIONS, *_PROPERTIES, *_PAIRS)

Notifier = Callable[[Context], None]
Replay = bool | str | Mapping[str, bool | str]
DEFAULT = Policy()

_EXPRESSION = re.compile(r"\{\{.*?\}\}", re.DOTALL)
_UNKNOWN = "\ue000"  # stands for a value that only a run will know


def command_words(given: Mapping[str, Any]) -> list[str]:
    """From rendered values by the names in ARGUMENTS. Each typed value stays one value, whatever it holds."""
    values = {name: value for name, value in given.items() if value is not None}
    _check_types(values)
    command = values.get("streaming_args", ())
    words = without_launcher(shell_words(command) if isinstance(command, str) else list(map(_text, command)))
    return words + [word for pair in _typed_options(values) for word in pair]


def _typed_options(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for path in _listed(values.get("input_paths", ())):
        # Commas within braces belong to a glob. The parser would take any other as the end of a path.
        yield "-input", re.sub(r"(\\.|\{(?:[^{}]|\{[^{}]*\})*\})|,", lambda found: found[1] or r"\,", path)
    for name in ("files", "archives"):
        for path in _listed(values.get(name, ())):
            yield f"-{name}", path.replace("%", "%25").replace(",", "%2C") if "," in path else path
    for name, value in values.items():
        if name in _OPTIONS:
            yield _OPTIONS[name], _text(value)
        elif name in _PROPERTIES:
            yield "-D", f"{_PROPERTIES[name]}={value}"
        elif name in _PAIRS:
            yield from ((_PAIRS[name], f"{key}={_text(text)}") for key, text in value.items())
    yield from (("--secret", str(name)) for name in values.get("secrets", ()))


def _listed(value: Any) -> list[str]:
    many = isinstance(value, Sequence) and not isinstance(value, str)
    paths = [path for each in value for path in _listed(each)] if many else [_text(value)]
    if value is None or "" in paths:
        raise UsageError("One of the job's paths is empty. Check the template or the task that gives it.")
    return paths


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_types(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name in _PAIRS:
            if not isinstance(value, Mapping) or any(not key or "=" in str(key) for key in value):
                raise UsageError(f"{name} takes a dict of names and values, and a name cannot hold `=`.")
        elif name in ("num_reducers", *_PROPERTIES):
            if not (_text(value).isdecimal() or _UNKNOWN in str(value)):
                raise UsageError(f"{name} is {value!r}; give a whole number, from 0.")
        elif name in _OPTIONS and isinstance(value, list | tuple | set | dict):
            raise UsageError(f"{name} takes one value, and was given a {type(value).__name__}.")
        elif isinstance(value, set | dict):
            raise UsageError(f"{name} takes text or a list, and was given a {type(value).__name__}.")


def credentials_in(value: Any) -> list[str]:
    """In one rendered argument, which may be a dict of variables, a whole command or one word of it."""
    found = Credentials()
    if isinstance(value, Mapping):
        for name, text in value.items():
            found.conceal(str(name), _text(text))
    elif isinstance(value, str):
        words = [value]
        with suppress(UsageError):
            words += shell_words(value)
        for word in words:
            found.conceal_command(program_words(word))
            if pair := re.fullmatch(r"([\w.-]+)=(.*)", word, re.DOTALL):
                found.conceal(pair[1], pair[2])
    return list(found.values())


def declared_credentials(given: Mapping[str, Any]) -> list[str]:
    """In all the rendered arguments. Those of `secrets` are found even if the command is mistaken."""
    found = list(map(_text, given["secrets"].values())) if isinstance(given["secrets"], Mapping) else []
    with suppress(UsageError):
        options = Options(command_words(given))
        values = options.pairs("D") | options.pairs("jobconf") | options.pairs("cmdenv")
        found += [values[name] for name in options.all("secret") if name in values]
    return found


def check_unrendered(given: Mapping[str, Any]) -> None:
    """Refuse what will be a mistake whatever the templates come to."""
    values = {name: _masked(value) for name, value in given.items()}
    for name in _PAIRS:
        if values[name] == _UNKNOWN:
            del values[name]
    if _may_hide_options(values["streaming_args"] or ()):
        command_words(values | {"streaming_args": None})
        return
    options = Options(command_words(values))
    for option, name in (("input", "input_paths"), ("output", "output_path")):
        if option not in options:
            raise UsageError(f"The job has no {option}. Give {name}, or -{option} in streaming_args.")
    for option in _OPTIONS.values():
        if not any(_UNKNOWN in value for value in options.all(option[1:])):
            options.one(option[1:])


def _may_hide_options(command: Any) -> bool:
    """A template in an option's place may name any. In one string, a template that is a whole word may add some."""
    words = shell_words(command) if isinstance(command, str) else list(map(str, command))
    return any(
        word.startswith("-") or not before.startswith("-") or (isinstance(command, str) and word == _UNKNOWN)
        for before, word in pairwise(["", *words])
        if _UNKNOWN in word.partition("=")[0]
    )


def is_known(value: Any) -> bool:
    """Whether the value is the same before and after rendering."""
    return bool(_masked(value) == value)


def _masked(value: Any) -> Any:
    is_block = isinstance(value, str) and ("{%" in value or "{#" in value)
    if is_block or isinstance(value, XComArg) or callable(value):
        return _UNKNOWN
    if isinstance(value, str | os.PathLike):
        return _EXPRESSION.sub(_UNKNOWN, str(value))
    if isinstance(value, list | tuple):
        return list(map(_masked, value))
    if isinstance(value, Mapping):
        return {key: _masked(each) for key, each in value.items()}
    return value


def setting(task: Any, name: str) -> Any:
    """An argument of a task, mapped or not. None if it differs between instances."""
    return task.partial_kwargs.get(name) if isinstance(task, MappedOperator) else getattr(task, name, None)


def policy_of(accountability: Any, tamper_rate: Any, *replays: Any, default_replay: ReplayMode = "confined") -> Policy:
    """From rendered values, of which None stands for the default. The first `replay` that is given counts."""
    replay = next((each for each in replays if each is not None), None)
    modes = replay_modes(replay, default_replay)
    return Policy(_number("accountability", accountability), _number("tamper_rate", tamper_rate), modes)


def check_unrendered_policy(accountability: Any, tamper_rate: Any, replay: Any = None) -> None:
    policy_of(
        accountability if is_known(accountability) else None, tamper_rate if is_known(tamper_rate) else None, replay
    )


def _number(name: str, value: Any) -> float:
    try:
        return float(getattr(DEFAULT, name) if value is None else value)
    except (TypeError, ValueError):
        raise UsageError(f"{name} is {value!r}; give a number, such as {getattr(DEFAULT, name)}.") from None


def deadline_seconds(deadline: Any) -> float | None:
    seconds = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
    if seconds is None or (isinstance(seconds, int | float) and seconds > 0):
        return seconds
    raise UsageError(f"deadline is {deadline!r}; give a timedelta, or a number of seconds above 0.")


def notifiers_in(given: Any) -> list[Notifier]:
    notifiers = list(given) if isinstance(given, list | tuple) else [given] if given else []
    if not all(map(callable, notifiers)):
        raise UsageError("on_conviction takes a notifier, a function of the context, or a list of those.")
    return notifiers
