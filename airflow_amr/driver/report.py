"""How a job stands, for the command line, the operators and the UI alike."""

from collections import Counter, defaultdict

from airflow_amr.ledger import attempts, datasets, jobs
from airflow_amr.ledger.datasets import DatasetRecord
from airflow_amr.model.conviction import TrialRun, trial_words
from airflow_amr.model.plan import Attempt, JobRecord
from airflow_amr.model.value import Value
from airflow_amr.model.verdict import TRUST_WORDS, describe_checks
from airflow_amr.slice import Slice


class Report(Value):
    record: JobRecord
    attempts: tuple[Attempt, ...]
    dataset: DatasetRecord | None
    trials: dict[str, list[TrialRun]] = {}
    """By the name of the attempt that was on trial."""

    @property
    def published(self) -> bool:
        return self.record.state == "published"

    @property
    def convicted(self) -> list[str]:
        return sorted({attempt.worker for attempt in self.attempts if attempt.blame == "convicted"})

    @property
    def suspects(self) -> list[str]:
        return sorted({attempt.worker for attempt in self.attempts if attempt.blame == "suspect"} - {*self.convicted})

    @property
    def trial_findings(self) -> list[str]:
        tried = (each for each in self.attempts if each.name in self.trials)
        return [f"{each.worker} got {each.name} wrong. {trial_words(self.trials[each.name])}" for each in tried]

    @property
    def drill_went_unnoticed(self) -> bool:
        drill, states = self.record.plan.job.drill, ((each.worker, each.state) for each in self.attempts)
        return drill is not None and self.published and drill.went_unnoticed(states)

    @property
    def evidence(self) -> list[str]:
        return [attempt.evidence for attempt in self.attempts if attempt.evidence]

    @property
    def counters(self) -> dict[str, Counter[str]]:
        """The programs' own counters, summed over each task's last good attempt. They are not audited."""
        last = {each.task: each for each in self.attempts if each.state in ("passed", "unaudited")}
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for attempt in last.values():
            for group, counts in attempt.counters.items():
                totals[group].update(counts)
        return dict(totals)

    @property
    def what_was_checked(self) -> list[str]:
        """For a published job, as sentences."""
        if not (policy := self.record.policy):
            return ["The output is unaudited: nothing has checked that it is right."]
        passed = [each.verdict for each in self.attempts if each.verdict and each.state == "passed"]
        findings = (finding for verdict in passed for finding in verdict.stages)
        return [*describe_checks(findings, policy), TRUST_WORDS[self.record.plan.trust]]

    @property
    def blame(self) -> list[str]:
        """Who was convicted or is suspected, as sentences."""
        convicted, suspects, lines = " and ".join(self.convicted), " and ".join(self.suspects), []
        if convicted and self.record.plan.job.drill:
            lines.append(f"Convicted in a drill: {convicted}. A drill puts no worker in quarantine.")
        elif convicted:
            lines.append(
                f"Convicted and quarantined: {convicted}. A worker in quarantine gets no tasks until it is released. "
                "`amr workers` lists the published outputs that hold its earlier work."
            )
        if suspects:
            lines.append(f"Suspected, but not proven to be at fault: {suspects}.")
        return lines


def report(amr: Slice, job_id: str) -> Report:
    with amr.ledger.reading() as db:
        record = jobs.get(db, job_id)
        return Report(
            record,
            tuple(attempts.of_job(db, job_id)),
            datasets.get(db, record.dataset),
            attempts.trials_of_job(db, job_id),
        )
