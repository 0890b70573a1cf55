"""Hadoop's configuration files."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementInclude, ElementTree

from airflow_amr.model.errors import UsageError

UMASK = "fs.permissions.umask-mode"

SITES = ("core-site.xml", "hdfs-site.xml", "mapred-site.xml", "yarn-site.xml")

_REFERENCE = re.compile(r"\$\{([^${}\s]+)\}")
_MAX_NESTING = 20
_SYMBOLIC = r"([ugoa]*)([-=+])([rwx]*)"


class AclsDisabledError(OSError):
    """The site does not set dfs.namenode.acls.enabled."""


def read_site(folder: Path, overrides: Mapping[str, str]) -> dict[str, str]:
    """The folder's properties under `overrides`, with `${name}` and `${env.NAME}` filled in."""
    properties: dict[str, str] = {}
    for path in (folder / name for name in SITES):
        if path.exists():
            properties |= _read_properties(path)
    properties |= overrides
    return {name: _expand(value.strip(), properties) for name, value in properties.items()}


def site_umask(config: Mapping[str, str] | None = None, config_dir: str | None = None) -> int:
    """HDFS leaves the umask to its clients. It is looked for where Hadoop's own look."""
    properties, home = config or {}, os.environ.get("HADOOP_HOME")
    if folder := config_dir or os.environ.get("HADOOP_CONF_DIR") or (home and f"{home}/etc/hadoop"):
        properties = read_site(Path(folder), properties)
    return parse_umask(properties.get(UMASK, "022"))


def parse_umask(text: str) -> int:
    """The rights that are kept from the group and from others. The owner needs all of its own."""
    if re.fullmatch(r"[0-7]{3,4}", text):
        return int(text, 8) & 0o077
    if not re.fullmatch(rf"{_SYMBOLIC}(\s*,\s*{_SYMBOLIC})*", text):
        raise UsageError(f"{UMASK} is {text!r}. Write it as 027, or as u=rwx,g=rx,o=.")
    allowed = 0
    for who, sign, rights in re.findall(_SYMBOLIC, text):  # This form names what is allowed.
        bits = sum(bit for right, bit in zip("rwx", (4, 2, 1), strict=True) if right in rights)
        for letter, shift in (("g", 3), ("o", 0)):
            if sign != "-" and (letter in who or "a" in who or not who):
                allowed |= bits << shift
    return 0o077 & ~allowed


def _read_properties(path: Path) -> dict[str, str]:
    try:
        root = ElementTree.parse(path).getroot()
        ElementInclude.include(root, base_url=str(path))
    except (OSError, SyntaxError) as error:
        raise UsageError(f"Cannot read Hadoop's configuration file {path}: {error}") from error
    return {entry.findtext("name", "").strip(): entry.findtext("value", "") for entry in root.iter("property")}


def _expand(value: str, properties: Mapping[str, str]) -> str:
    def lookup(reference: re.Match[str]) -> str:
        if reference[1].startswith("env."):
            name, _, default = reference[1].removeprefix("env.").partition(":-")
            return os.environ.get(name) or default or reference[0]
        return properties.get(reference[1], reference[0])

    for _ in range(_MAX_NESTING):
        value = _REFERENCE.sub(lookup, value)
    return value
