"""Puts a staged folder in an output's place, and finishes or undoes a swap that was cut short.

A publisher works in a hidden sibling of the output: it stages in `new`, and the old output moves to `old`, or to `new`
where two folders can be exchanged in one step. The manifest's digest goes into the ledger first, as the journal. The
swap is the commit: whoever finds a journal's manifest at its output records it, and no lock is held meanwhile.

A publisher that has lost its job may still be running. It is stopped by renaming its sibling, after which none of its
own renames can succeed.
"""

import ctypes
import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from airflow_amr.ledger import datasets, jobs
from airflow_amr.model.cluster import UMASK
from airflow_amr.model.errors import AmrError, OutageError, UsageError
from airflow_amr.model.manifest import METADATA_FOLDER, SUCCESS_NAME
from airflow_amr.model.plan import Plan
from airflow_amr.model.value import digest_of
from airflow_amr.slice.cleanup import discard, remove_work
from airflow_amr.slice.slice import Slice
from airflow_amr.storage import filesystems
from airflow_amr.storage.blobs import copy_file
from airflow_amr.storage.datasets import Dataset, find_dataset
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.hadoop_site import parse_umask

log = logging.getLogger(__name__)

_NEW, _OLD, _STARTED, _ENDED = "new", "old", "started", ".ended"
_REPLACED = "replaced"
"""Earlier versions staged in the sibling itself, and moved the old output to another sibling with this label."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _sibling_prefix(output: str) -> tuple[str, str]:
    parent, _, name = output.rpartition("/")
    return parent, f".amr-{digest_of(name.encode(errors='surrogateescape'))[:12]}-"


def _sibling(output: str, label: str) -> str:
    parent, prefix = _sibling_prefix(output)
    return f"{parent}/{prefix}{label}.{secrets.token_hex(4)}"


def _siblings(storage: Storage, output: str) -> dict[str, str]:
    """Each one's URL, and its label: the id of the job that made it, or `replaced`."""
    parent, prefix = _sibling_prefix(output)
    names = [name for name in storage.list_names(parent or "/") if name.startswith(prefix)]
    return {f"{parent}/{name}": name.removeprefix(prefix).partition(".")[0] for name in names}


class Swap:
    """One try at publishing. It needs storage only, so it can be settled while the ledger is down."""

    def __init__(self, storage: Storage, output: str, job_id: str) -> None:
        self._storage, self._output, self._job_id = storage, output, job_id
        self._folder = _sibling(output, job_id)
        self.staged = f"{self._folder}/{_NEW}"
        self._digest, self._done = "", False

    def prepare(self, properties: Mapping[str, str]) -> None:
        """Make `staged`, closed to whoever the site's umask, the job's own, or the old output keeps out."""
        storage, output = self._storage, self._output
        storage.make_folder(f"{self._folder}/{_STARTED}")
        storage.make_folder(self.staged)
        denied = ~storage.mode_of(output) & 0o077 if storage.exists(output) else 0
        if not filesystems.is_local(output):
            denied |= parse_umask(properties.get(UMASK, "000"))
        if denied and (mode := storage.mode_of(self.staged)) & denied:
            storage.make_folder(self.staged, mode & ~denied)

    def commit(self, digest: str) -> None:
        storage, output = self._storage, self._output
        # Writing a file can make its folders again, so a sibling that was taken away may be back, but incomplete.
        if not storage.exists(f"{self._folder}/{_STARTED}"):
            raise OutageError(f"Another process removed what was staged for {output}. Run the job again.")
        self._digest = digest
        if not storage.exists(output):
            storage.rename(self.staged, output)
        elif not (filesystems.is_local(output) and _exchange(self.staged, output)):
            storage.rename(output, f"{self._folder}/{_OLD}")
            storage.rename(self.staged, output)
        self._done = True

    def settle(self) -> bool:
        """After an interruption: whether the new output was put in place. If not, the old one is there again."""
        if self._done:
            return True
        if not self._digest:
            self._storage.remove(self._folder)
            return False
        try:
            # First, since a rename whose answer was lost may still be on its way.
            ended = _end_sibling(self._storage, self._folder, self._output, self._job_id)
            _put_back(self._storage, ended, self._output)
            return _dataset_at(self._storage, self._output, self._digest) is not None
        except OSError as error:
            raise OutageError(
                f"Storage failed while {self._output} was being replaced, so it is not known whether the new output is "
                f"in place: {error}. When storage is mended, run `amr gc`, which finishes or undoes the swap."
            ) from error


def _exchange(one: str, other: str) -> bool:
    """Swap two folders in one step, where the system can, so that a reader never finds the output missing."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = [path.encode(errors="surrogateescape") for path in (one, other)]
    return bool(rename and rename(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0)


def _end_sibling(storage: Storage, folder: str, output: str, job_id: str) -> str:
    """Put it out of its publisher's reach, unless another process just has. Returns its new URL."""
    ended = _sibling(output, job_id) + _ENDED
    _move(storage, folder, ended)
    return ended


def _put_back(storage: Storage, folder: str, output: str) -> None:
    """Undo a swap that stopped between its two renames."""
    if {_NEW, _OLD} <= set(storage.list_names(folder)) and not storage.exists(output):
        _move(storage, f"{folder}/{_OLD}", output)


def _move(storage: Storage, source: str, target: str) -> None:
    """Another process that is recovering may get there first, and HttpFS does not say why a rename failed."""
    try:
        storage.rename(source, target)
    except OSError:
        if storage.exists(source):
            raise


def _readable_dataset(storage: Storage, folder: str) -> Dataset | None:
    try:
        return find_dataset(storage, folder)
    except UsageError:  # such as a manifest that was being written
        return None


def _dataset_at(storage: Storage, output: str, *digests: str) -> Dataset | None:
    found = _readable_dataset(storage, output)
    return found if found and found.digest in digests and found.manifest.output == output else None


def record_swap(amr: Slice, output: str) -> bool:
    """Whether a swap at `output` was missing from the ledger. It counts whatever has become of its job since."""
    with amr.ledger.reading() as db:
        digests = jobs.journals(db, output).get(output)
    if not (digests and (dataset := _dataset_at(amr.storage, output, *digests))):
        return False
    with amr.ledger.writing() as db:
        datasets.record_published(db, dataset)
    return True


def catch_up(amr: Slice) -> None:
    """For readers of the ledger: record every output that is in place and that its publisher could not record.

    With none, this is one query. It only warns of an output that it cannot reach or record.
    """
    with amr.ledger.reading() as db:
        outputs = jobs.journals(db)
    for output in outputs:
        try:
            if record_swap(amr, output):
                recover(amr, output)
        except (AmrError, OSError) as error:
            log.warning("The ledger may be behind on %s: %s", output, error)


def recover(amr: Slice, output: str, *, driving: str = "") -> None:
    """Make the output and the ledger agree, and clear away every sibling but those of jobs that hold the lease.

    The siblings of the job that this process is `driving` go too: they are an earlier driver's, or done with.
    """
    storage = amr.storage
    record_swap(amr, output)
    siblings = _siblings(storage, output)  # before the ledger is read, so that all of their jobs are in it
    with amr.ledger.reading() as db:
        holders = jobs.lease_holders(db, output)
    if holders.get(driving) == amr.holder:
        del holders[driving]
    for url, label in siblings.items():
        if not (label in holders or label == _REPLACED or url.endswith(_ENDED)):
            _end_sibling(storage, url, output, label)
    siblings = _siblings(storage, output) if siblings else {}
    leftovers = {url: label for url, label in siblings.items() if label == _REPLACED or url.endswith(_ENDED)}
    for url, label in leftovers.items():
        if label != _REPLACED:
            _put_back(storage, url, output)
        elif not storage.exists(output):
            _move(storage, url, output)
    record_swap(amr, output)  # a publisher may have swapped just before it was stopped
    if leftovers:
        with suppress(FileNotFoundError):  # another process is doing the same
            _clear_away(amr, output, leftovers)


def recover_all(amr: Slice) -> None:
    """At each output that a publisher has left unfinished. It only warns of one that it cannot reach."""

    @cache
    def hidden_in(folder: str) -> list[str]:
        return [name for name in amr.storage.list_names(folder or "/") if name.startswith(".")]

    catch_up(amr)
    with amr.ledger.reading() as db:
        outputs = jobs.journalled_outputs(db)
    for output in outputs:
        parent, prefix = _sibling_prefix(output)
        try:
            if any(name.startswith(prefix) for name in hidden_in(parent)):
                recover(amr, output)
        except (UsageError, OSError) as error:
            log.warning("Could not clear up around %s: %s", output, error)


def discard_unless_published(amr: Slice, plan: Plan) -> None:
    """For a job that has just lost its lease. Its publisher may have got as far as the swap."""
    with amr.ledger.reading() as db:
        journalled = bool(jobs.get(db, plan.job.id).dataset)
    if not journalled:  # it can never swap now, so its waves need not wait on the output's storage
        discard(amr, plan)
    recover(amr, plan.output)
    with amr.ledger.reading() as db:
        published = jobs.standing(db, plan.job.id)[0] == "published"
    if journalled and not published:
        discard(amr, plan)


def _clear_away(amr: Slice, output: str, leftovers: Mapping[str, str]) -> None:
    """The siblings go last, since they are what shows that there is clearing up to do."""
    with amr.ledger.reading() as db:
        current = datasets.current_at(db, output)
    if current and current.job_id in leftovers.values() and (made := _dataset_at(amr.storage, output, current.digest)):
        remove_work(amr.storage, made.manifest, keep_for_refinement=True)
    for url in leftovers:
        folders = (f"{url}/{_OLD}", f"{url}/{_NEW}", url)
        held = list(filter(None, (_readable_dataset(amr.storage, folder) for folder in folders)))
        if current and any(dataset.digest == current.digest for dataset in held):
            continue  # the ledger knows of nothing that has replaced it, so this is its only copy
        for dataset in held:
            _retire(amr, dataset)
        for folder in folders:
            amr.storage.remove(f"{folder}/{SUCCESS_NAME}")  # first, for a reader that still has the folder open
        amr.storage.remove(url)


def _retire(amr: Slice, dataset: Dataset) -> None:
    """Keep the provenance of a replaced dataset if a job has read it, so that traces still pass through."""
    with amr.ledger.reading() as db:
        record, read = datasets.get(db, dataset.digest), datasets.readers(db, dataset.digest)
    if not record or not record.replaced or record.metadata_folder:
        return
    if not read:
        remove_work(amr.storage, dataset.manifest, keep_for_refinement=False)
        if dataset.manifest.provenance:
            amr.storage.remove(dataset.manifest.provenance)
        return
    retired = f"{amr.root}/retired/{dataset.digest}/{METADATA_FOLDER}"
    amr.storage.make_folder(retired, 0o700)
    for name in amr.storage.list_names(dataset.metadata):
        draft = f"{retired}/.{secrets.token_hex(8)}"  # two processes may be at this, and neither may cut a file short
        copy_file(amr.storage, f"{dataset.metadata}/{name}", draft)
        amr.storage.rename(draft, f"{retired}/{name}")
    with amr.ledger.writing() as db:
        datasets.move_metadata(db, dataset.digest, retired)
