"""The options of a Hadoop Streaming command, gathered by name."""

import difflib
from collections import defaultdict
from collections.abc import Sequence

from airflow_amr.model.errors import UsageError
from airflow_amr.planning.credentials import concealed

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
