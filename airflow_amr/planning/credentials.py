"""Finds the credentials in a command, and leaves placeholders, so that what is stored and shown holds none.

These are the secrets that a job's programs need. For the credentials that open storage, see slice.py.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count, pairwise

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import SHORTEST_MASKED
from airflow_amr.model.recipe import placeholder

_NAME = re.compile(
    r"""(password|passwd|passphrase|secret|(?<!job\.)credential|webhook|(api|access|account|private)[._-]?key)
        (?!.*(file|path|dir|provider)$)
    | (token|(^|[._-])(pass|pw|auth|sig|signature))$ | [._-]pwd$ | (?-i:^[Pp]wd$)
    | (?<!sort)(?<!join)(?<!group)(?<!partition)(?<!primary)(?<!output)(?<!input)(?<=[a-z0-9])[._-]key$""",
    re.IGNORECASE | re.VERBOSE,
)
_HADOOPS_OWN = ("fs.", "dfs.", "ssl.", "hadoop.", "yarn.")
# Hadoop hides these from its own logs too (hadoop.security.sensitive-config-keys).
_HADOOP_HIDES = re.compile(
    r"username$|encryption\.(key|algorithm|context)|oauth|\.sas\.|fs\.gs\.(auth|encryption|proxy)"
)

_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=")
_VALUE = re.compile(r"""(?!=|\$\{?[A-Z0-9])(?:"([^"]+)"|'([^']+)'|([^\s;&"']+))""")
_LISTED_VALUE = re.compile(r'"([^"]+)"|([^,"][^,]*)')
_COMMAND, _CODE = "command", re.compile(r"[\w.]+\(|\$\{?\w+\}?$")  # as in awk's `token=tolower($1)`
_URL_PASSWORD = re.compile(r"://[^\s/:\[]*:(?!\d*(?:[/?,;]|$))(\S+)@")
_HEADER = re.compile(r"(?:Bearer|Authorization: *\w+) +([\w.~+/=-]+)")


def is_credential(name: str) -> bool:
    return _NAME.search(name) is not None


def is_hadoops_credential(name: str) -> bool:
    """Such a property opens a file system or a key store for Java."""
    return name.startswith(_HADOOPS_OWN) and (is_credential(name) or _HADOOP_HIDES.search(name) is not None)


def refuse_in_url(url: str) -> str:
    """A file's URL is its name in the ledger, the manifest and every trace, so no placeholder can stand in it."""
    scheme, _, rest = url.partition("://")
    query = rest.partition("?")[2]
    if rest and (_URL_PASSWORD.search(url) or any(map(is_credential, _ASSIGNMENT.findall(query)))):
        raise UsageError(
            f"A {scheme}:// URL holds a credential, which would be stored and shown with the file's name. Take it out, "
            "and give it in the connection's storage field, or in the variables that the file system's library reads."
        )
    return url


class Credentials(dict[str, str]):
    """The values that have been taken out, by the names in their placeholders."""

    def __init__(self, declared: Mapping[str, str] = {}) -> None:
        """`declared` are the variables and properties that the job's author has called credentials."""
        super().__init__()
        self._declared = declared

    def conceal(self, name: str, text: str) -> str:
        """The value of a variable or a property."""
        if name in self._declared or is_credential(name) or is_hadoops_credential(name):
            return self._take(name, text)
        pieces, done = [], 0
        for start, end, found in sorted([*_within(name, text), *self._declared_within(text)], key=_leftmost_longest):
            if start >= done:
                pieces += [text[done:start], self._take(found, text[start:end])]
                done = end
        return "".join(pieces) + text[done:]

    def _declared_within(self, text: str) -> Iterator[tuple[int, int, str]]:
        for name, value in self._declared.items():
            if len(value) >= SHORTEST_MASKED:
                yield from ((*found.span(), name) for found in re.finditer(re.escape(value), text))

    def conceal_command(self, argv: Sequence[str]) -> tuple[str, ...]:
        return tuple(self._conceal_word(before, word) for before, word in pairwise(["", *argv]))

    def _conceal_word(self, before: str, word: str) -> str:
        if re.fullmatch(r"--?\w[\w-]*", before) and not word.startswith("-") and is_credential(before):
            return self._take(before, word)
        name, _, value = word.partition("=")
        # A word that has no dash and holds a space is a script, of which only the first word is the value.
        if re.fullmatch(r"[\w.-]+", name) and is_credential(name) and value and (name[0] == "-" or " " not in value):
            return f"{name}={self._take(name, value)}"
        return self.conceal(_COMMAND, word)

    def _take(self, name: str, value: str) -> str:
        if not value:
            return value
        plain = re.sub("[^A-Za-z0-9]", "_", name).lstrip("_")
        names = chain([plain], (f"{plain}_{number}" for number in count(2)))
        return placeholder(next(each for each in names if self.setdefault(each, value) == value))


def _leftmost_longest(found: tuple[int, int, str]) -> tuple[int, int]:
    return found[0], -found[1]


def _within(name: str, text: str) -> Iterator[tuple[int, int, str]]:
    """Where each credential within the text starts and ends, and a name for it."""
    values = _LISTED_VALUE if name.endswith(".env") else _VALUE
    for assignment in _ASSIGNMENT.finditer(text):
        value = values.match(text, assignment.end())
        if value and is_credential(assignment[1]) and not (name == _COMMAND and _CODE.match(value[0])):
            yield *value.span(value.lastindex or 0), assignment[1]
    for pattern, kind in ((_URL_PASSWORD, "password"), (_HEADER, "token")):
        yield from ((*found.span(1), f"{name}_{kind}") for found in pattern.finditer(text))


def concealed(text: str) -> str:
    """For a message that quotes a command."""
    return " ".join(Credentials().conceal_command(text.split(" ")))
