"""Checks a published output, and the ledger's chain. Whatever does not hold is a MalformedError."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from airflow_amr.ledger import attempts, chain, datasets
from airflow_amr.ledger.chain import head_file, read_head
from airflow_amr.model.errors import DamagedError, MalformedError
from airflow_amr.model.job import Segment, attempt_name
from airflow_amr.model.manifest import MANIFEST_NAME, METADATA_FOLDER, STATEMENTS_NAME, SUCCESS_NAME, Manifest
from airflow_amr.model.receipt import Receipt
from airflow_amr.model.value import Blob, digest_of
from airflow_amr.model.verdict import Verdict
from airflow_amr.slice import Slice
from airflow_amr.storage.blobs import blob_of, file_chunks, segment_chunks
from airflow_amr.storage.filesystems import Storage
from airflow_amr.support.signing import PublicKey, holds, require_canonical, unseal

_MAX_MANIFEST_BYTES = 256 << 20


class CheckedOutput(NamedTuple):
    manifest: Manifest
    digest: str
    provenance_checked: bool
    """False if it is kept apart from the output, and out of reach."""


def check_output(storage: Storage, output: str, keys: Sequence[PublicKey]) -> CheckedOutput:
    metadata = f"{output}/{METADATA_FOLDER}"
    manifest, digest = _manifest(storage, metadata, keys)
    names = set(storage.list_names(output))
    # Readers of a Hadoop output skip only names that begin with an underscore or a dot.
    if added := sorted(name for name in names - {part.name for part in manifest.parts} if name[0] not in "_."):
        raise MalformedError(f"it holds files that the manifest does not list: {', '.join(added[:10])}")
    if missing := sorted({SUCCESS_NAME, *(part.name for part in manifest.parts)} - names):
        raise MalformedError(f"it lacks {', '.join(missing[:10])}")
    for part in manifest.parts:
        _check_file(storage, f"{output}/{part.name}", part.blob)
    _check_file(storage, f"{metadata}/{STATEMENTS_NAME}", manifest.statements)
    _check_statements(storage, manifest, Segment(f"{metadata}/{STATEMENTS_NAME}", 0, manifest.statements), keys)

    reachable = not manifest.provenance or storage.exists(manifest.provenance)
    indexes = {stage.provenance for attempt in manifest.attempts for stage in attempt.stages}
    for blob in filter(None, indexes | {part.pages for part in manifest.parts} if reachable else ()):
        _check_file(storage, f"{manifest.provenance or metadata}/{blob.digest}", blob)
    return CheckedOutput(manifest, digest, reachable)


def _manifest(storage: Storage, metadata: str, keys: Sequence[PublicKey]) -> tuple[Manifest, str]:
    try:
        with storage.open_read(f"{metadata}/{MANIFEST_NAME}") as stream:
            sealed = stream.read(_MAX_MANIFEST_BYTES)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise MalformedError(
            f"it has no {METADATA_FOLDER}/{MANIFEST_NAME}, so it is not an output that a job published"
        ) from None
    require_canonical(sealed)
    return unseal(sealed, Manifest, keys), digest_of(sealed)


def _check_file(storage: Storage, url: str, expected: Blob) -> None:
    filesystem, path = storage.locate(url)
    if not filesystem.isfile(path):
        raise MalformedError(f"{url} is missing")
    if blob_of(file_chunks(storage, url)) != expected:
        raise MalformedError(f"{url} does not match its digest")


def _check_statements(storage: Storage, manifest: Manifest, statements: Segment, keys: Sequence[PublicKey]) -> None:
    try:
        envelopes = b"".join(segment_chunks(storage, statements)).splitlines()
    except DamagedError as error:
        raise MalformedError(str(error)) from error
    receipts = {digest_of(each) for each in envelopes if holds(each, Receipt)}
    verdicts = [unseal(each, Verdict, keys) for each in envelopes if not holds(each, Receipt)]
    passed = {each.attempt for each in verdicts if each.receipt in receipts and each.outcome == "passed"}
    for attempt in manifest.attempts if manifest.policy else ():
        if (name := attempt_name(attempt.task, attempt.number)) not in passed:
            raise MalformedError(f"it has no passing verdict for {name}")


def check_in_ledger(amr: Slice, output: CheckedOutput) -> bool:
    """Whether this ledger published the output. If so, its chain must still reach the manifest's head."""
    with amr.ledger.reading() as db:
        if not datasets.get(db, output.digest):
            return False
        if not chain.reaches(db, *output.manifest.chain):
            raise MalformedError("the output is intact, but the ledger has lost or changed entries since it was made")
    return True


class CheckedLedger(NamedTuple):
    length: int
    signed_length: int
    """How many entries a signed head covers."""


def check_ledger(amr: Slice, keys: Sequence[PublicKey]) -> CheckedLedger:
    path = head_file(amr.ledger, amr.home)
    head = read_head(path, keys)
    heads = [(head.length, head.hash, str(path))] if head else []
    with amr.ledger.reading() as db:
        # Read before the chain, so that a job that is running now cannot make it look short.
        published, referenced = datasets.where(db), attempts.last_entry(db)
        length, manifests = 0, set()
        for length, envelope in chain.checked_entries(db):
            try:
                if holds(envelope, Manifest):
                    unseal(envelope, Manifest, keys)
                    manifests.add(digest_of(envelope))
                elif not holds(envelope, Receipt):
                    unseal(envelope, Verdict, keys)
            except MalformedError as error:
                raise MalformedError(f"in entry {length:,}, {error}") from error
        if referenced > length or any(each.digest not in manifests for each in published):
            raise MalformedError(f"its chain ends at entry {length:,}, and its tables refer to entries that it lacks")
        for dataset in published:
            with suppress(MalformedError, OSError):  # an output that has been changed or removed shows nothing
                if (
                    dataset.metadata_folder
                    and (found := _manifest(amr.storage, dataset.metadata_folder, keys))[1] == dataset.digest
                ):
                    heads.append((*found[0].chain, f"the manifest of {dataset.output}"))
        for position, digest, source in heads:
            if not chain.reaches(db, position, digest):
                raise MalformedError(
                    f"its chain has been cut or rewritten: {source} was signed when it had {position:,} entries, "
                    f"and they are not the first of the {length:,} that it has now"
                )
    if not head and any(path.parent.glob("*.json")):
        raise MalformedError(f"it has been replaced: the signed checkpoints in {path.parent} are another ledger's")
    return CheckedLedger(length, max((position for position, _, _ in heads), default=0))
