"""Rule 2: what follows for a worker whose attempt was wrong."""

import logging

from airflow_amr.ledger import workers
from airflow_amr.model.attempt import Attempt
from airflow_amr.slice.decision import Blame, proven
from airflow_amr.slice.tracking import TrackedJob

log = logging.getLogger(__name__)


def settle(job: TrackedJob, task: str) -> None:
    """Convict the workers that another attempt at this task has now shown to be wrong."""
    for blame in list(proven(job.attempts[task])):
        if blame.wrong.verdict and blame.wrong.verdict.same_environment:
            _convict(job, blame)
        else:
            _suspect(job, blame.wrong, "its interpreter or the calendar day differed from the replay's")


def settle_unproven(job: TrackedJob) -> None:
    """When the job has passed, wrong attempts that no other worker repeated leave their workers suspects."""
    for attempt in [each for each in job.all_attempts() if each.state == "wrong" and not each.blame]:
        _suspect(job, attempt, "no other worker's output was there to compare with the replay's")


def _convict(job: TrackedJob, blame: Blame) -> None:
    wrong, witness = blame
    reason = f"{wrong.name} was wrong, and {witness.worker} then gave the auditor's output."
    with job.writing() as db:
        job.update(db, wrong, blame="convicted")
        if not job.plan.job.drill:
            workers.set_standing(db, wrong.worker, "quarantined", "auditor", reason, job.id)
    log.warning("%s is convicted: %s", wrong.worker, reason)


def _suspect(job: TrackedJob, wrong: Attempt, doubt: str) -> None:
    reason = f"{wrong.name} was wrong, but {doubt}."
    with job.writing() as db:
        job.update(db, wrong, blame="suspect")
        if not job.plan.job.drill and wrong.worker not in workers.quarantined(db):
            workers.set_standing(db, wrong.worker, "suspect", "auditor", reason, job.id)
    log.warning("%s is a suspect: %s", wrong.worker, reason)
