"""The auditor group: hands attempts to member processes in random order, and signs and records what they find."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Sequence

from airflow_amr.audit.case import Case, Finding
from airflow_amr.audit.manager import audit_seconds, estimate
from airflow_amr.engines.processes import Call
from airflow_amr.ledger import attempts, workers
from airflow_amr.model.attempt import Attempt
from airflow_amr.model.errors import DamagedError, OutageError
from airflow_amr.model.value import ROLES
from airflow_amr.model.verdict import Policy
from airflow_amr.slice.credentials import with_credentials
from airflow_amr.slice.decision import Audit
from airflow_amr.slice.dispatch import printable
from airflow_amr.slice.head import record_head
from airflow_amr.slice.settings import cores
from airflow_amr.slice.tracking import TrackedJob
from airflow_amr.storage.signing import seal

log = logging.getLogger(__name__)
sizing = logging.getLogger(f"{__name__}.manager")

_TRIES = 3


class AuditorGroup:
    def __init__(self, job: TrackedJob, policy: Policy, deadline: float | None = None) -> None:
        """`deadline` is in seconds from now. It sizes the group, and never cuts an audit short."""
        if drill := job.plan.job.drill:
            drill.check(job.plan.job.recipe, job.record.policy and policy)
        self._job, self._policy, self._key = job, policy, job.amr.key
        self._due = None if deadline is None else time.monotonic() + deadline
        self._size, self._late = 0, False
        self._outages: Counter[str] = Counter()
        self.busy: dict[str, Call] = {}

    def start(self, audits: Sequence[Audit]) -> None:
        waiting = [audit for audit in audits if audit.attempt.name not in self.busy]
        if waiting:
            self._resize(audits)
        for audit in secrets.SystemRandom().sample(waiting, max(0, min(len(waiting), self._size - len(self.busy)))):
            self.busy[audit.attempt.name] = self._job.amr.pool.start(
                "airflow_amr.audit.auditor:audit_attempt", self._case(audit)
            )

    def _resize(self, audits: Sequence[Audit]) -> None:
        """The manager's part. The group grows as attempts end and their cost becomes known."""
        most = self._job.amr.settings.auditors or cores()
        left = None if self._due is None else self._due - time.monotonic()
        if self._size == most and (left is None or self._late):
            return
        unfinished = sum(not each or each[-1].state == "running" for each in self._job.attempts.values())
        costs = [audit_seconds(audit.attempt, self._policy, audit.whole) for audit in audits]
        likely = estimate(costs, unfinished, most, left)
        if likely.size > self._size:
            self._size = likely.size
            sizing.info(
                "Auditor group: %d of at most %d, for %d audits: about %.1f s of work, done in %.1f s.",
                *(likely.size, most, likely.audits, likely.work, likely.seconds),
            )
        if left is not None and likely.seconds > left and not self._late:
            self._late = True
            sizing.warning(
                "The audit is likely to miss its deadline: it needs about %.1f s, and %.1f s are left. It goes on in "
                "full. To speed it up, give the slice more auditors or the audit more shards.",
                *(likely.seconds, max(left, 0)),
            )

    def _case(self, audit: Audit) -> Case:
        job, (attempt, whole, stateful) = self._job, audit
        with job.amr.ledger.reading() as db:
            seed = attempts.seed(db, job.id, attempt)
            if workers.standings(db).get(attempt.worker) == "suspect":
                whole = frozenset(ROLES)
        assert attempt.receipt
        return Case(
            with_credentials(job.amr, job.plan, [job.order(attempt)])[0],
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
        if judged:
            record_head(self._job.amr)
        return judged

    def _record(self, attempt: Attempt, finding: Finding) -> Attempt:
        job, verdict = self._job, finding.verdict
        sealed = seal(verdict, {"receipt": verdict.receipt}, self._key)
        with job.writing() as db:
            attempt = job.remember(
                attempts.record_verdict(db, job.id, attempt, sealed, verdict, finding.differences, finding.seconds)
            )
            if attempt.state == "passed" and workers.trust_if_proven(db, attempt.worker, job.id):
                log.info("%s has passed enough whole replays, and is trusted again.", attempt.worker)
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
