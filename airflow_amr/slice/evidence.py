"""Writes the one file that shows a conviction to be just, and that needs neither the ledger nor the work folder."""

from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from airflow_amr.audit.evidence import PROGRAMS, STATEMENTS
from airflow_amr.ledger import attempts, keys
from airflow_amr.model.evidence import Evidence
from airflow_amr.model.receipt import segments_in
from airflow_amr.model.verdict import Exhibits
from airflow_amr.slice.decision import Blame
from airflow_amr.slice.tracking import TrackedJob
from airflow_amr.storage.blobs import blob_of, segment_chunks
from airflow_amr.storage.dossier import dossier_bytes
from airflow_amr.storage.signing import Envelope, seal


def write_evidence(job: TrackedJob, blame: Blame, exhibits: Exhibits) -> str:
    """The file's URL. Raises DamagedError if an exhibit has been lost."""
    amr, plan, wrong = job.amr, job.plan, blame.wrong
    with amr.ledger.reading() as db:
        envelopes = [envelope for attempt in blame for envelope in attempts.envelopes(db, job.id, attempt)]
        differences, enrolled = attempts.differences(db, job.id, wrong), keys.held_by(db, wrong.worker)
    receipt = msgspec.json.decode(envelopes[0], type=Envelope)
    worker_key = next((key.pem for key in enrolled if key.signed(receipt)), "")

    contents: dict[str, Iterable[bytes]] = {name: [each] for name, each in zip(STATEMENTS, envelopes, strict=True)}
    members = {name: blob_of(chunks) for name, chunks in contents.items()}
    for name, blob in ({PROGRAMS: plan.job.bundle} | exhibits.files).items():
        members[name], contents[name] = blob, segment_chunks(amr.storage, segments_in(plan.audit_folder, (blob,))[0])
    index = Evidence(
        job.order(wrong),
        plan.name,
        plan.owner,
        datetime.now(UTC).isoformat(timespec="seconds"),
        # The embedded engine's keys are derived from the auditors' own, so they prove nothing to a third party.
        "worker-key" if worker_key and plan.engine != "embedded" else "master",
        worker_key,
        differences,
        members,
    )
    sealed = seal(index, {name: blob.digest for name, blob in members.items()}, amr.key)

    folder, name = f"{amr.root}/evidence", f"{job.id}-{wrong.name}{'-drill' if plan.job.drill else ''}.tar"
    amr.storage.make_folder(folder, 0o700)
    try:
        with amr.storage.open_write(f"{folder}/.{name}") as stream:
            stream.writelines(dossier_bytes(sealed, [(each, members[each].size, contents[each]) for each in members]))
        amr.storage.rename(f"{folder}/.{name}", f"{folder}/{name}")
    finally:
        amr.storage.remove(f"{folder}/.{name}")
    return f"{folder}/{name}"
