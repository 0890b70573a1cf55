"""What traces have found out by replay. It is saved in the job's audit folder, since the output stays as it was signed.

TASK.STAGE           the stage's refined spans
TASK.STAGE.widened   its recorded spans were disproved; this has the columns of its trail as one wide span
confirmed-DIGEST     the steps with this digest were confirmed

Each file is true by itself and appears whole, so of two traces at once either may win.
"""

import logging
from contextlib import suppress
from functools import cached_property

from blake3 import blake3

from airflow_amr.model.manifest import REFINED_FOLDER
from airflow_amr.provenance.capture import Columns
from airflow_amr.provenance.packed import pack
from airflow_amr.provenance.trails import HeldFile, Trail
from airflow_amr.storage.blobs import write_at_once
from airflow_amr.storage.filesystems import Storage

log = logging.getLogger(__name__)

_HEADER = b"AMRSPANS\x01"
_UNREADABLE = (FileNotFoundError, NotADirectoryError, PermissionError)


class Saved:
    def __init__(self, storage: Storage, audit_folder: str) -> None:
        self._storage, self._folder = storage, f"{audit_folder}/{REFINED_FOLDER}"
        self._held: dict[str, Trail] = {}

    @cached_property
    def _names(self) -> set[str]:
        with suppress(*_UNREADABLE):
            return set(self._storage.list_names(self._folder))
        return set()

    def get(self, name: str) -> Trail | None:
        """None too for a file that is damaged or of another version, since replays can make it again."""
        if name in self._names and name not in self._held:
            with suppress(*_UNREADABLE), self._storage.open_read(f"{self._folder}/{name}") as stream:
                header, digest, data = stream.read(len(_HEADER)), stream.read(32), stream.read()
                if header == _HEADER and digest == blake3(data).digest():
                    self._held[name] = HeldFile(name, data).columns
        return self._held.get(name)

    def put(self, name: str, columns: Columns) -> None:
        data = b"".join(pack(columns))
        self._held[name] = HeldFile(name, data).columns
        try:
            self._storage.make_folder(self._folder)
            write_at_once(self._storage, f"{self._folder}/{name}", _HEADER + blake3(data).digest() + data)
        except OSError as error:
            log.warning("What the replays showed is not saved, so the next trace will repeat them: %s", error)
