"""Splits a Hadoop Streaming command into words, and gathers its options by name.

The job's command is split as a shell would split it, and a program's command as Hadoop does.
"""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from airflow_amr.model.errors import UsageError
from airflow_amr.planning.credentials import concealed

_SHELL_PIECE = re.compile(
    r"""(?P<continuation>\\[ \t]*\r?\n|\\\Z) | (?P<blank>[ \t\r\n\xa0]+) | \\(?P<escaped>.)
    | '(?P<single>[^']*)' | \$'(?P<ansi>(?:[^'\\]|\\.)*)' | "(?P<double>(?:[^"\\]|\\.)*)"
    | (?P<plain>[^ \t\r\n\xa0\\'"$]+|\$(?=[\w{(]).|\$) | (?P<unclosed>.)""",
    re.VERBOSE | re.DOTALL,
)
_EXPANSION = r"`|\$[\w{(]"
_LAUNCHER_NAMES = ("hadoop", "yarn", "mapred", "hadoop-streaming")

_FLAGS = ("lazyOutput", "background", "verbose", "info", "debug")
_ONE_VALUE = (
    *("output", "mapper", "combiner", "reducer", "inputformat", "outputformat", "partitioner", "numReduceTasks"),
    *("io", "inputreader", "mapdebug", "reducedebug", "additionalconfspec"),
    *("D", "conf", "fs", "dfs", "jt", "files", "archives", "libjars", "tokenCacheFile"),
    "secret",
)
# A shell's glob gives these several values.
_MANY_VALUES = ("input", "file", "cacheFile", "cacheArchive", "cmdenv", "jobconf")
_NAMES = (*_FLAGS, *_ONE_VALUE, *_MANY_VALUES)


def shell_words(command: str) -> list[str]:
    """Split as a shell would. What only a running shell could do is refused, rather than taken literally."""
    words: list[str] = []
    is_open = False
    position = 0
    while piece := _SHELL_PIECE.match(command, position):
        kind, position = str(piece.lastgroup), piece.end()
        text = piece[kind]
        if kind == "unclosed":
            raise UsageError(f"The command has a {text} that is never closed. Add the closing quote.")
        if kind == "plain" and not is_open and text.startswith("#"):
            position = piece.start() + len(command[piece.start() :].partition("\n")[0])
        elif kind == "blank":
            is_open = False
        elif kind != "continuation":
            # Where Hadoop is installed does not matter, so the launcher may hold variables.
            if any(word.startswith("-") and word != "--config" for word in words):
                _refuse_shell_syntax(kind, text)
            if not is_open:
                words.append("")
            words[-1] += _unquote(kind, text, is_open)
            is_open = True
    return words


def _refuse_shell_syntax(kind: str, text: str) -> None:
    pattern = {"plain": rf"{_EXPANSION}|[|<>;&]", "double": _EXPANSION}.get(kind)
    if pattern and (found := re.search(pattern, re.sub(r"\\.", "", text))):
        raise UsageError(
            f"The command uses {found[0]!r}, which needs a shell, and none runs here. Write the value out or use a "
            "Jinja template, and leave out pipes and redirections. If it is meant literally, put it in single quotes."
        )


def _unquote(kind: str, text: str, is_open: bool) -> str:
    if kind == "double":
        return re.sub(r'\\(?:\n|([$`"\\]))', r"\1", text)
    if kind == "ansi":
        return os.fsdecode(os.fsencode(text).decode("unicode_escape").encode("latin-1"))
    return os.path.expanduser(text) if kind == "plain" and not is_open else text  # noqa: PTH111


def without_launcher(words: list[str]) -> list[str]:
    """Drop a leading `hadoop jar FILE`, `yarn jar FILE`, `mapred streaming` or EMR's `hadoop-streaming`."""
    if words and words[0].rpartition("/")[2] in _LAUNCHER_NAMES:
        words = words[3:] if words[1:2] == ["--config"] else words[1:]
    elif words[1:2] in (["jar"], ["streaming"]) and not words[0].startswith("-"):
        words = words[1:]
    if words[:1] == ["streaming"]:
        return words[1:]
    if words[:1] == ["jar"]:
        return words[3:] if words[2:3] == ["org.apache.hadoop.streaming.HadoopStreaming"] else words[2:]
    return words


def program_words(command: str) -> tuple[str, ...]:
    """Split as Hadoop Streaming does: at spaces and at quotes, with no escapes, and dropping empty words."""
    pieces = re.findall(r""""([^"]*)"?|'([^']*)'?|([^ "']+)""", command)
    return tuple(filter(None, map("".join, pieces)))


def seems_a_pipeline(command: str) -> bool:
    """Whether a program's command has a `|` of its own, outside quotes and before what could be a program."""
    return re.search(r" \| +[\w./]", re.sub(r""""[^"]*"|'[^']*'""", "_", command)) is not None


class Options:
    """Unlike Hadoop, this takes generic options such as -D anywhere, and any number of times."""

    def __init__(self, words: Sequence[str]) -> None:
        self._values: defaultdict[str, list[str]] = defaultdict(list)
        name, needs_value = "", False
        for word in words:
            is_option = word.startswith("-") and word.lstrip("-") in _NAMES
            if needs_value and is_option:
                break
            if needs_value or (name in _MANY_VALUES and not word.startswith("-")):
                self._values[name].append(word)
                needs_value = False
            elif is_option:
                name = word.lstrip("-")
                needs_value = name not in _FLAGS
                self._values.setdefault(name, [])
            elif word.startswith("-D") and "=" in word:
                name = "D"
                self._values[name].append(word[2:])
            else:
                raise UsageError(_unexpected(word, name))
        if needs_value:
            raise UsageError(f"-{name} needs a value. Give one after it.")

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def one(self, name: str) -> str | None:
        values = list(dict.fromkeys(self.all(name)))
        if len(values) > 1:
            raise UsageError(
                f"-{name} is given as both {concealed(values[0])!r} and {concealed(values[1])!r}. Keep one."
            )
        return values[0] if values else None

    def pairs(self, name: str) -> dict[str, str]:
        """The values of an option that takes `name=value`. The last one of a name wins."""
        pairs: dict[str, str] = {}
        for text in self.all(name):
            key, equals, value = text.partition("=")
            if not key or not equals:
                # A stray word is often the rest of the value before it, which may be a credential.
                place = f"the word after {next(reversed(pairs))}" if pairs else "its first word"
                raise UsageError(f"-{name} takes name=value, with no space around the =, and {place} is not that.")
            pairs.pop(key, None)
            pairs[key] = value
        return pairs


def _unexpected(word: str, after: str) -> str:
    if word.startswith(("-", "\N{EN DASH}", "\N{EM DASH}")):
        name = word.partition("=")[0]
        close = difflib.get_close_matches(name[1:], _NAMES, 1)
        advice = f"Did you mean -{close[0]}?" if close else "Check it against the options in docs/streaming.md."
        return f"{name} is not an option of Hadoop Streaming. {advice}"
    if not after:
        shown = concealed(word)
        return f"The command starts with {shown!r}. Only Hadoop Streaming jobs can run: start with options like -input."
    return f"A stray argument follows the value of -{after}. Put a value that holds spaces in quotes."
