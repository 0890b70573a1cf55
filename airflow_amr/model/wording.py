"""Wording that the command, the pages and messages share.

A message gives its advice once, as it would be typed in a shell, and in backticks: "Ship it with `-files`."
`for_operator` respells that advice for someone who runs the job from Airflow.
"""

import json
import re
from collections.abc import Iterable

NO_ALARM = (
    "No alarm fired, so this drill tested nothing. Either its worker finished no task, or its tampering happened to "
    "leave the output unchanged."
)
ATTEMPT_STATE_WORDS = {
    "unaudited": "The attempt finished, but no auditor has checked its output.",
    "wrong": "The worker's output is not what the program gave when the auditor ran it, so it was rejected.",
    "damaged": "A file of the attempt is missing or has changed, so it was rejected. No worker is blamed.",
    "unverifiable": "The auditor could not check the output, so it cannot be published. No worker is blamed.",
    "failed": "The attempt ended with an error.",
    "lost": "The attempt ended without reporting a result, as when its worker dies.",
    "abandoned": "The attempt was stopped or set aside, through no fault of its own.",
}
"""`running` and `passed` need no explaining."""
STANDING_WORDS = {
    "suspect": (
        "It got a task wrong, but no trial has proved it at fault. It still gets tasks, and the auditor checks them "
        "in full until enough have passed."
    ),
    "quarantined": "It gets no tasks until it is released.",
}
_LONGEST_PRINTABLE = 6000
_OPERATOR_ARGUMENTS = {
    "--replay": "replay",
    "--overwrite": "overwrite=True",
    "--no-audit": "audit=False",
    "--secret": "secrets",
    "-input": "input_paths",
    "-output": "output_path",
    "-mapper": "mapper",
    "-combiner": "combiner",
    "-reducer": "reducer",
    "-files": "files",
    "-archives": "archives",
    "-numReduceTasks": "num_reducers",
    "-partitioner": "partitioner",
    "-inputformat": "input_format",
    "-outputformat": "output_format",
    "-cmdenv": "env",
    "-D": "properties",
}
_ADVICE = re.compile(rf"`({'|'.join(_OPERATOR_ARGUMENTS)})(?: ([^`\s]+))?`")
_PARTITION_FOLDER = re.compile(r".*(=|\d{4}).*|[\d_:.-]+")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    """A worker's words, cut short and without control characters, so that they cannot take over a terminal."""
    return re.sub(r"[^\t\n -~\xa0-\ud7ff\ue000-\U0010ffff]", "\ufffd", text[:_LONGEST_PRINTABLE])


def for_operator(message: str) -> str:
    """The message with each flag in backticks replaced by the operator's argument that does the same."""

    def respell(advice: re.Match[str]) -> str:
        argument, value = _OPERATOR_ARGUMENTS[advice[1]], advice[2]
        if value is None or argument == "secrets":
            return f"`{argument}`"
        if argument in ("env", "properties"):
            name, _, text = value.partition("=")
            return f"`{argument}={json.dumps({name: text})}`"
        if (argument, value) == ("replay", "off"):
            return "`replay=False`"
        return f"`{argument}={value if value.isdecimal() else json.dumps(value)}`"

    return _ADVICE.sub(respell, message)


def name_from_path(output: str, other_outputs: Iterable[str] = ()) -> str:
    """Enough of the end of an output's path to tell its job from others, such as `clicks/dt=2026-03-05`.

    A folder that is named by a date, a number or `key=value` says little alone, so the name goes on past it.
    """
    folders, others = output.split("/"), [other for other in other_outputs if other != output]
    for start in range(len(folders) - 1, 0, -1):
        name = "/".join(folders[start:])
        if not _PARTITION_FOLDER.fullmatch(folders[start]) and not any(other.endswith(f"/{name}") for other in others):
            return name
    return output
