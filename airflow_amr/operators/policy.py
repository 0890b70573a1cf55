"""An audit's settings, from arguments as a DAG gives them."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.definitions.mappedoperator import MappedOperator

from airflow_amr.model.errors import UsageError
from airflow_amr.model.verdict import Policy, ReplayMode, replay_modes
from airflow_amr.operators.arguments import is_known

Notifier = Callable[[Context], None]
Replay = bool | str | Mapping[str, bool | str]

DEFAULT = Policy()


def setting(task: Any, name: str) -> Any:
    """An argument of a task, mapped or not. None if it differs between instances."""
    return task.partial_kwargs.get(name) if isinstance(task, MappedOperator) else getattr(task, name, None)


def policy_of(accountability: Any, tamper_rate: Any, *replays: Any, slice_replay: ReplayMode = "confined") -> Policy:
    """From rendered values, of which None stands for the default. The first `replay` that is given counts."""
    replay = next((each for each in replays if each is not None), None)
    modes = replay_modes(replay, slice_replay)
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
