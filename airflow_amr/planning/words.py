"""The two ways in which a command becomes words: a shell's for the job's command, and Hadoop's for a program's."""

import os
import re

from airflow_amr.model.errors import UsageError

_SHELL_PIECE = re.compile(
    r"""(?P<continuation>\\[ \t]*\r?\n|\\\Z) | (?P<blank>[ \t\r\n\xa0]+) | \\(?P<escaped>.)
    | '(?P<single>[^']*)' | \$'(?P<ansi>(?:[^'\\]|\\.)*)' | "(?P<double>(?:[^"\\]|\\.)*)"
    | (?P<plain>[^ \t\r\n\xa0\\'"$]+|\$(?=[\w{(]).|\$) | (?P<unclosed>.)""",
    re.VERBOSE | re.DOTALL,
)
_EXPANSION = r"`|\$[\w{(]"
_LAUNCHERS = ("hadoop", "yarn", "mapred", "hadoop-streaming")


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
    if words and words[0].rpartition("/")[2] in _LAUNCHERS:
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
