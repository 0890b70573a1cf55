"""The rule by which a worker is convicted. This takes values and returns values.

A trial runs a wrong attempt's task again: five times on the suspect and eight times on another worker, one after
another in a secret order. Each run's output is compared with that of the auditor's replay. The suspect is convicted
only if all of its own runs differ and none of the others does.

If a program's output does not depend on the worker, then whatever the clock or chance does to it, just one of the
1,287 orders convicts. The other worker could lie, so the auditor then replays the task eight more times itself.

The one conviction without a trial is for a malformed file that matches the worker's own receipt, where the auditor's
replay made a well-formed one. No program can cause that. driver/blame.py applies both.
"""

import random
from collections.abc import Sequence
from typing import Literal

from airflow_amr.model.value import Value

Side = Literal["suspect", "other", "auditor"]
RunResult = Literal["same", "different", "void"]
TrialOutcome = Literal["convicted", "right-again", "unrepeatable", "unfinished"]

RUNS: dict[Side, int] = {"suspect": 5, "other": 8, "auditor": 8}
MOST_VOID_RUNS = 3


class TrialRun(Value):
    side: Side
    worker: str
    """Empty for the auditor."""
    result: RunResult
    """A run that gave no output is void, and is done again."""
    receipt: str = ""
    """The digest of the worker's receipt."""
    reason: str = ""
    """Why it is void."""


def next_side(seed: str, runs: Sequence[TrialRun]) -> Side:
    """Who has the next run of a trial that has no outcome yet."""
    sides: list[Side] = [side for side in RUNS if side != "auditor" for _ in range(RUNS[side])]
    random.Random(f"trial {seed}").shuffle(sides)
    done = sum(run.result != "void" for run in runs)
    return sides[done] if done < len(sides) else "auditor"


def outcome(runs: Sequence[TrialRun]) -> TrialOutcome | None:
    """None while more runs are needed. The first run that speaks for the suspect ends the trial."""
    counted = [run for run in runs if run.result != "void"]
    if any(run.result == "different" and run.side != "suspect" for run in counted):
        return "unrepeatable"
    if any(run.result == "same" and run.side == "suspect" for run in counted):
        return "right-again"
    if all(sum(run.side == side for run in counted) >= needed for side, needed in RUNS.items()):
        return "convicted"
    return "unfinished" if len(runs) - len(counted) > MOST_VOID_RUNS else None


def trial_words(runs: Sequence[TrialRun]) -> str:
    """What the trial showed, as sentences about the suspect."""
    others = " and ".join(dict.fromkeys(run.worker for run in runs if run.side == "other" and run.result != "void"))
    match outcome(runs):
        case "convicted":
            return (
                f"In a trial it ran the same task {RUNS['suspect']} more times and was wrong each time, while "
                f"{RUNS['other']} runs on {others} and {RUNS['auditor']} by the auditor all gave the same output."
            )
        case "right-again":
            return "In a trial it ran the same task again and got it right, so it is not proven to be at fault."
        case "unrepeatable":
            return (
                f"In a trial, {runs[-1].worker or 'the auditor'} ran the same task and did not get the expected output "
                "either. So the program does not always print the same for the same input, and no worker is at fault."
            )
        case "unfinished":
            return (
                "Its trial could not be finished, so it is not proven to be at fault. The last run gave no output: "
                f"{runs[-1].reason}"
            )
    return "It has not had a trial, so it is not proven to be at fault."
