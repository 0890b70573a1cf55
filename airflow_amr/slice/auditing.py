"""The auditor group: hands attempts to member processes in random order, and signs and records what they find."""

import logging
import secrets
from collections import Counter
from collections.abc import Sequence

from airflow_amr.audit.case import Case, Finding
from airflow_amr.engines.processes import Call
from airflow_amr.ledger import attempts
from airflow_amr.model.attempt import Attempt
from airflow_amr.model.errors import DamagedError, OutageError
from airflow_amr.model.verdict import Policy
from airflow_amr.slice.decision import Audit
from airflow_amr.slice.dispatch import printable
from airflow_amr.slice.settings import cores
from airflow_amr.slice.tracking import TrackedJob
from airflow_amr.storage.signing import seal

log = logging.getLogger(__name__)

_TRIES = 3


class AuditorGroup:
    def __init__(self, job: TrackedJob, policy: Policy, deadline: float | None = None) -> None:
        if drill := job.plan.job.drill:
            drill.check(job.plan.job.recipe, job.record.policy and policy)
        self._job, self._policy = job, policy
        self._size = job.amr.settings.auditors or cores()
        self._outages: Counter[str] = Counter()
        self.busy: dict[str, Call] = {}

    def start(self, audits: Sequence[Audit]) -> None:
        waiting = [audit for audit in audits if audit.attempt.name not in self.busy]
        for audit in secrets.SystemRandom().sample(waiting, min(len(waiting), self._size - len(self.busy))):
            self.busy[audit.attempt.name] = self._job.amr.pool.start(
                "airflow_amr.audit.auditor:audit_attempt", self._case(audit)
            )

    def _case(self, audit: Audit) -> Case:
        job, (attempt, whole, stateful) = self._job, audit
        with job.amr.ledger.reading() as db:
            seed = attempts.seed(db, job.id, attempt)
        assert attempt.receipt
        return Case(
            job.order(attempt),
            attempt.receipt,
            attempt.receipt_digest,
            seed,
            self._policy,
            job.plan.trust,
            job.plan.audit_folder,
            attempt.seconds,
            whole,
            stateful,
        )

    def collect(self) -> list[Attempt]:
        """The attempts that have just been judged."""
        judged = []
        for name in [name for name, call in self.busy.items() if call.done()]:
            try:
                finding = self.busy.pop(name).result(Finding)
            except OutageError as error:
                self._outages[name] += 1
                if self._outages[name] >= _TRIES:
                    raise OutageError(
                        f"The audit of {name} could not be done, and nobody is blamed: {error}"
                    ) from error
                log.warning("The audit of %s will be done again: %s", name, error)
            else:
                judged.append(self._record(self._job.find(name), finding))
        return judged

    def _record(self, attempt: Attempt, finding: Finding) -> Attempt:
        job, verdict = self._job, finding.verdict
        sealed = seal(verdict, {"receipt": verdict.receipt}, job.amr.key)
        with job.writing() as db:
            attempt = job.remember(
                attempts.record_verdict(db, job.id, attempt, sealed, verdict, finding.differences, finding.seconds)
            )
        level = logging.INFO if verdict.outcome == "passed" else logging.WARNING
        log.log(level, "%s on %s: %s. %s", attempt.name, attempt.worker, verdict.outcome, printable(verdict.words()))
        if verdict.damaged_url.startswith(f"{job.plan.job.work}/"):
            job.mark_damaged(
                DamagedError(f"{verdict.damaged_url} is missing or does not match its digest", verdict.damaged_url)
            )
        return attempt

    def cancel(self) -> None:
        while self.busy:
            self.busy.popitem()[1].cancel()
