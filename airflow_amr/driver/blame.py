"""What follows for a worker whose attempt was wrong. A drill's blame stays within its job.

It is a suspect at once, with evidence that is marked unproven. It is convicted by a trial, or by a malformed file under
its own receipt. It is cleared if the job shows that its program, and not the worker, is the cause.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from airflow_amr.driver.tracking import TrackedJob
from airflow_amr.evidence import Proof, WrongAttempt, write_evidence
from airflow_amr.ledger import attempts, datasets, keys, workers
from airflow_amr.model.conviction import TrialRun, outcome, trial_words
from airflow_amr.model.errors import DamagedError
from airflow_amr.model.plan import Attempt, Blame

log = logging.getLogger(__name__)
capacity = logging.getLogger(f"{__name__}.capacity")

_LOGGED_DATASETS = 20

Trials = Mapping[str, Sequence[TrialRun]]


def _is_malformed(attempt: Attempt) -> bool:
    return bool(attempt.verdict and attempt.verdict.kept_files and attempt.verdict.stages[-1].malformed)


def _wrong_by_worker(everything: Iterable[Attempt], trials: Trials) -> dict[str, list[Attempt]]:
    """A worker's evidence and its one trial are about its first. Each further trial could convict it by chance."""

    def strength(attempt: Attempt) -> tuple[bool, ...]:
        has_files = bool(attempt.verdict and attempt.verdict.kept_files)
        return _is_malformed(attempt), attempt.name in trials, bool(attempt.evidence), has_files

    found = defaultdict(list)
    for attempt in sorted((each for each in everything if each.state == "wrong"), key=strength, reverse=True):
        found[attempt.worker].append(attempt)
    return found


def _is_unrepeatable(trials: Trials) -> bool:
    return any(outcome(runs) == "unrepeatable" for runs in trials.values())


def awaiting_trial(everything: Iterable[Attempt], trials: Trials, quarantined: frozenset[str]) -> list[Attempt]:
    """A quarantined worker gets no task, not even for its trial."""
    return [
        first
        for worker, (first, *_) in _wrong_by_worker(everything, trials).items()
        if first.blame == "suspect" and first.evidence and worker not in quarantined
        if not (outcome(trials.get(first.name, ())) or _is_unrepeatable(trials))
    ]


def settle(job: TrackedJob, *, trials_are_over: bool = False, program_at_fault: bool = False) -> None:
    """Bring blame, evidence and standings into line with what the job has shown so far.

    A trial convicts only once all are over, since a later one may show that the program is not repeatable.
    """
    cleared = program_at_fault or _is_unrepeatable(job.trials)
    for attempt in [each for each in job.all_attempts() if each.blame == "suspect" and each.state != "wrong"]:
        _clear(job, [attempt], f"{attempt.name} passed when it was audited again with other settings.")
    for wrong in _wrong_by_worker(job.all_attempts(), job.trials).values():
        first, runs = wrong[0], job.trials.get(wrong[0].name, [])
        if any(each.blame == "convicted" for each in wrong):
            _mark(job, wrong, "convicted", {each.name: each.evidence for each in wrong})
        elif _is_malformed(first) and (evidence := _evidence(job, first, "malformed")):
            _convict(
                job, wrong, evidence, f"For {first.name} it handed in a malformed file, which no honest run makes."
            )
        elif cleared:
            _clear(job, wrong, f"The program, and not the worker, seems to be the reason that {first.name} differed.")
        elif trials_are_over and outcome(runs) == "convicted" and (evidence := _evidence(job, first, "trial")):
            _convict(job, wrong, evidence, f"{first.name} was wrong. {trial_words(runs)}")
        else:
            _suspect(job, wrong)
            if trials_are_over and runs:
                log.warning("%s stays a suspect. %s", first.worker, trial_words(runs))


def _evidence(job: TrackedJob, wrong: Attempt, proof: Proof) -> str:
    """Its URL. Empty if a file that it needs has been lost."""
    amr, by_trial = job.amr, proof == "trial"
    with amr.ledger.reading() as db:
        sealed_receipt, sealed_verdict = attempts.envelopes(db, job.id, wrong)
        known = WrongAttempt(
            job.order(wrong),
            sealed_receipt,
            sealed_verdict,
            attempts.differences(db, job.id, wrong),
            keys.held_by(db, wrong.worker),
            amr.engine.workers_keep_keys,
            job.trials[wrong.name] if by_trial else (),
            attempts.trial_receipts(db, job.id, wrong.name) if by_trial else {},
        )
    try:
        return write_evidence(amr.storage, amr.key, f"{amr.root}/evidence", job.plan, known, proof)
    except DamagedError:
        return ""


def _mark(
    job: TrackedJob, wrong: Sequence[Attempt], blame: Blame, evidence: Mapping[str, str], reason: str = ""
) -> None:
    """With a `reason`, the worker's standing follows in the same transaction."""
    changed = [each for each in wrong if (each.blame, each.evidence) != (blame, evidence.get(each.name, ""))]
    if not changed:
        return
    worker = wrong[0].worker
    with job.writing() as db:
        for each in changed:
            job.update(db, each, blame=blame, evidence=evidence.get(each.name, ""))
        if reason and not job.plan.job.drill:
            workers.follow_blame(db, worker, blame, reason, job.id)
    for url in {each.evidence for each in changed} - {"", *evidence.values()}:
        job.amr.storage.remove(url)


def _suspect(job: TrackedJob, wrong: Sequence[Attempt]) -> None:
    first = wrong[0]
    if all(each.blame for each in wrong):
        return
    is_news = not any(each.blame for each in wrong)
    evidence = first.evidence or _evidence(job, first, "none")
    _mark(job, wrong, "suspect", {first.name: evidence}, f"{first.name} was wrong." if is_news else "")
    if is_news:
        drill = " in a drill" if job.plan.job.drill else ""
        log.warning(
            "%s is now a suspect%s, because %s was wrong. It gets no more tasks of this job.",
            first.worker,
            drill,
            first.name,
        )


def _clear(job: TrackedJob, wrong: Sequence[Attempt], reason: str) -> None:
    if any(each.blame for each in wrong):
        _mark(job, wrong, "", {}, reason)
        log.warning("%s is no longer blamed. %s", wrong[0].worker, reason)


def _convict(job: TrackedJob, wrong: Sequence[Attempt], evidence: str, reason: str) -> None:
    worker = wrong[0].worker
    _mark(job, wrong, "convicted", {wrong[0].name: evidence}, reason)
    if job.plan.job.drill:
        log.warning("%s is convicted in a drill: %s Evidence: %s", worker, reason, evidence)
        return
    log.warning(
        "%s is convicted, and gets no more tasks until it is released: %s Evidence: %s", worker, reason, evidence
    )
    with job.amr.ledger.reading() as db:
        current = [each for each in datasets.affected_by(db, worker) if not each.dataset.replaced]
        quarantined = workers.quarantined(db)
    for each in current[:_LOGGED_DATASETS]:
        log.warning(
            "%s %s.", each.dataset.output, "holds work by that worker" if each.direct else "was made from its work"
        )
    if len(current) > _LOGGED_DATASETS:
        log.warning("`amr workers show %s` lists all %d such outputs.", worker, len(current))
    _warn_if_few_are_left(job.amr.engine.workers(), quarantined)


def _warn_if_few_are_left(available: frozenset[str] | None, quarantined: frozenset[str]) -> None:
    if available is not None and len(left := available - quarantined) < 2:
        capacity.error(
            "The workers in quarantine get no tasks, which leaves %s. "
            "Add workers, or release one with `amr workers release NAME`.",
            f"only {min(left)}, so a task that it gets wrong cannot be run again" if left else "no worker at all",
        )
