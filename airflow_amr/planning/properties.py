"""A job's properties: read from -conf, -D and -jobconf, checked, and spelt as environment variables."""

import difflib
import re
from collections.abc import Iterator, Mapping
from xml.etree import ElementTree

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import PLACEHOLDER_START
from airflow_amr.planning.credentials import Credentials, refuse_in_url
from airflow_amr.planning.options import Options
from airflow_amr.planning.property_names import KNOWN_NAMES, OLD_NAMES
from airflow_amr.storage.filesystems import Storage, resolve

_MISSPELLING_LIKENESS = 0.9
# Linux refuses to start a program with a longer variable.
_MAX_VARIABLE_BYTES = 128_000


class Properties(dict[str, str]):
    """Values under their current names."""

    def number(self, name: str, default: int, least: int = 0) -> int:
        text = self.get(name, str(default)).strip()
        if not re.fullmatch(r"[+-]?[0-9]{1,19}", text) or int(text) < least:
            raise UsageError(f"{name} is {text!r}. Set it to a whole number of at least {least}.")
        return int(text)

    def flag(self, name: str, default: bool) -> bool:
        """As in Hadoop, anything but true or false means the default."""
        return {"true": True, "false": False}.get(self.get(name, "").strip().lower(), default)

    def separator(self, name: str) -> str:
        text = self.get(name) or "\t"
        if "\n" in text or "\r" in text:
            raise UsageError(f"{name} holds a line end, which would break each record in two. Choose another.")
        return text


def given_properties(storage: Storage, options: Options, files_base: str) -> dict[str, str]:
    layers = [_read_conf(storage, resolve(refuse_in_url(path), files_base)) for path in options.all("conf")]
    layers += [options.pairs("D"), options.pairs("jobconf")]
    return {OLD_NAMES.get(name.strip(), name.strip()): value for layer in layers for name, value in layer.items()}


def concealed_properties(given: Mapping[str, str], credentials: Credentials) -> Properties:
    earlier = set(credentials)
    concealed = {name: credentials.conceal(name, value) for name, value in given.items()}
    credentials.update({name: _expanded(credentials[name], given) for name in credentials.keys() - earlier})
    return Properties({name: _expanded(value, concealed) for name, value in concealed.items()})


def _expanded(text: str, properties: Mapping[str, str]) -> str:
    return re.sub(r"\$\{([^}$ ]+)\}", lambda name: properties.get(OLD_NAMES.get(name[1], name[1]), name[0]), text)


def _read_conf(storage: Storage, url: str) -> dict[str, str]:
    try:
        with storage.open_read(url) as stream:
            entries = ElementTree.parse(stream).iter("property")
    except (OSError, ElementTree.ParseError) as error:
        raise UsageError(f"Cannot read -conf {url}: {error}. Name a Hadoop configuration file in XML.") from error
    return {name: value for entry in entries if (name := entry.findtext("name")) and (value := entry.findtext("value"))}


def as_variables(properties: Properties) -> dict[str, str]:
    """Each property under its current and old names."""
    limit = properties.number("stream.jobconf.truncate.limit", -1, least=-1)
    names = {name: name for name in properties} | {old: new for old, new in OLD_NAMES.items() if new in properties}
    limit = limit if limit >= 0 else _MAX_VARIABLE_BYTES // 4

    def cut(text: str) -> str:
        return text if PLACEHOLDER_START in text else text[:limit]  # half a placeholder would stand for nothing

    return {re.sub("[^A-Za-z0-9]", "_", spelling): cut(properties[name]) for spelling, name in names.items()}


def property_warnings(properties: Mapping[str, str]) -> Iterator[str]:
    for name, value in properties.items():
        if name not in KNOWN_NAMES and (
            close := difflib.get_close_matches(name, sorted(KNOWN_NAMES), 1, _MISSPELLING_LIKENESS)
        ):
            yield f"The property {name} looks like a misspelling of {close[0]}. It is passed on as it is."
        elif name.endswith(("separator", "delimiter")) and re.fullmatch(r"(\\(?:[tnr]|u?[0-9]+|x\w\w))+", value):
            yield f"{name} is the characters {value}, as it is in Hadoop. For the escape, write $'{value}'."
        elif name.endswith(".failures.maxpercent") and value.strip() != "0":
            yield f"{name} has no effect: nothing is published unless every task passes."


def variable_warnings(cmdenv: Mapping[str, str]) -> Iterator[str]:
    for name, value in cmdenv.items():
        if " " in value:
            yield f"-cmdenv {name} holds a space. Programs get all of it, where Hadoop cuts it at the first space."


def stage_variables(properties: Properties, stage: str) -> dict[str, str]:
    """What `mapreduce.map.env=A=1,B=2` and `mapreduce.map.env.C=3` set, or their twins for reduce."""
    name = f"mapreduce.{stage}.env"
    listed = properties.get(name, properties.get("mapred.child.env", ""))
    variables = {key: quoted or plain for key, quoted, plain in re.findall(r'(\w+)=(?:"([^"]*)"|([^,]*))', listed)}
    prefix = f"{name}."
    return variables | {key.removeprefix(prefix): text for key, text in properties.items() if key.startswith(prefix)}
