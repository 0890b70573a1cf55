"""Writes the one file that shows what a worker did wrong, and that needs neither the ledger nor the work folder."""

from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from airflow_amr.audit.evidence import PROGRAMS, RECEIPT, VERDICT, trial_receipt_name
from airflow_amr.ledger import attempts, keys, trials
from airflow_amr.model.attempt import Attempt
from airflow_amr.model.evidence import Evidence, Proof
from airflow_amr.model.receipt import segments_in
from airflow_amr.model.verdict import Exhibits
from airflow_amr.slice.tracking import TrackedJob
from airflow_amr.storage.blobs import blob_of, segment_chunks
from airflow_amr.storage.dossier import dossier_bytes
from airflow_amr.storage.signing import Envelope, seal


def write_evidence(job: TrackedJob, wrong: Attempt, exhibits: Exhibits, proof: Proof) -> str:
    """The file's URL. It replaces earlier evidence on the attempt. Raises DamagedError if an exhibit is lost."""
    amr, plan = job.amr, job.plan
    with amr.ledger.reading() as db:
        envelopes = attempts.envelopes(db, job.id, wrong)
        trial_receipts = trials.receipts(db, job.id, wrong.name) if proof == "trial" else {}
        differences, enrolled = attempts.differences(db, job.id, wrong), keys.held_by(db, wrong.worker)
    receipt = msgspec.json.decode(envelopes[0], type=Envelope)
    worker_key = next((key.pem for key in enrolled if key.signed(receipt)), "")

    contents: dict[str, Iterable[bytes]] = {RECEIPT: envelopes[:1], VERDICT: envelopes[1:]}
    contents |= {trial_receipt_name(place): [sealed] for place, sealed in sorted(trial_receipts.items())}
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
        proof,
        # A lost run's reason may quote the program's stderr.
        tuple(replace(run, reason="") for run in job.trials[wrong.name]) if proof == "trial" else (),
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
