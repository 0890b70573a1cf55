"""Ends a job's waves and removes its files."""

from airflow_amr.ledger import jobs
from airflow_amr.model.job import attempt_name
from airflow_amr.model.manifest import JOB_NAME, REFINED_FOLDER, Manifest
from airflow_amr.model.plan import Plan
from airflow_amr.slice.credentials import CREDENTIALS_NAME
from airflow_amr.slice.slice import Slice
from airflow_amr.storage.filesystems import Storage


def kill_waves(amr: Slice, plan: Plan) -> None:
    with amr.ledger.reading() as db:
        live = [wave.id for wave in jobs.waves_of(db, plan.job.id).values() if wave.live]
    for wave_id in live:
        if plan.engine == amr.settings.engine:
            amr.engine.kill(wave_id)
        with amr.ledger.writing() as db:
            jobs.close_wave(db, plan.job.id, wave_id)


def discard(amr: Slice, plan: Plan) -> None:
    """For a job that will never publish. Evidence is kept elsewhere, and stands alone."""
    kill_waves(amr, plan)
    amr.storage.remove(plan.job.work)
    amr.storage.remove(plan.audit_folder)


def remove_work(storage: Storage, manifest: Manifest, *, keep_for_refinement: bool) -> None:
    """Traces replay the job's programs, and refining a wide span reads its map output. Nothing else is kept."""
    job, policy = manifest.job, manifest.policy
    stages = (stage for each in manifest.attempts for stage in each.stages)
    replayable = [
        stage for stage in stages if keep_for_refinement and policy and policy.mode(stage.stage) == "confined"
    ]
    kept: dict[str, set[str]] = {job.work: set(), manifest.audit_folder: set()}
    if replayable:
        kept[manifest.audit_folder] = {job.bundle.digest, JOB_NAME, CREDENTIALS_NAME, REFINED_FOLDER}
    if job.recipe.reducers and not all(stage.exact for stage in replayable):
        kept[job.work] = {attempt_name(each.task, each.number) for each in manifest.attempts if each.split}
    for folder, names in kept.items():
        for url in (
            [f"{folder}/{name}" for name in storage.list_names(folder) if name not in names] if names else [folder]
        ):
            storage.remove(url)
