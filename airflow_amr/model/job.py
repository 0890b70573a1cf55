"""A submitted job, the orders that its tasks are given, and the drill that it may carry."""

from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import Recipe, Variables, Word, placeholder
from airflow_amr.model.value import ROLES, Blob, Stage, Value


class Misbehaviour(NamedTuple):
    stages: tuple[Stage, ...]
    """Those in which it can happen. The first is the default."""
    words: str


_ANY = tuple(ROLES)
MISBEHAVIOURS = {
    "drop": Misbehaviour(_ANY, "drops lines"),
    "alter": Misbehaviour(_ANY, "alters values"),
    "invent": Misbehaviour(_ANY, "invents lines"),
    "duplicate": Misbehaviour(_ANY, "repeats lines"),
    "burst": Misbehaviour(_ANY, "drops one run of consecutive lines"),
    "reorder": Misbehaviour(_ANY, "reorders the values of a key, or the lines of a part file"),
    "wrong-partition": Misbehaviour(("map", "combine"), "sends lines to the wrong reducer"),
    "false-spans": Misbehaviour(_ANY, "gives the right output, but lies about which record made which line"),
    "wide-span": Misbehaviour(
        _ANY, "alters values, and avoids being sampled by not saying which record made which line"
    ),
    "silent-end": Misbehaviour(_ANY, "prints nothing at the end of input"),
    "stateless": Misbehaviour(_ANY, "restarts the program as it goes, so that it forgets earlier records"),
    "cheating-combiner": Misbehaviour(("combine",), "alters what the combiner printed"),
    "ignore-map": Misbehaviour(("reduce",), "leaves out one map's output"),
    "swap-files": Misbehaviour(_ANY, "swaps its output for another after reporting it"),
    "forged-receipt": Misbehaviour(_ANY, "alters values, and signs its report with a key that is not its own"),
    "stale-receipt": Misbehaviour(_ANY, "hands in its report from an earlier job"),
    "hostile-file": Misbehaviour(_ANY, "hands in a file that is made to crash its reader"),
    "hostile-path": Misbehaviour(_ANY, "leaves a link or a folder in place of its output"),
    "collude": Misbehaviour(_ANY, "alters the same values as every other worker in the drill"),
    "flip-bit": Misbehaviour(_ANY, "flips one bit of one value"),
}


class Drill(Value):
    """A request that chosen workers misbehave, so that ops can watch their alarms fire."""

    workers: tuple[str, ...]
    misbehaviour: str = "alter"
    rate: float = 0.01
    """The share of rows that are tampered with. It is always at least one row."""
    stage: Stage | None = None

    def __post_init__(self) -> None:
        if isinstance(self.workers, str) or not self.workers:
            raise UsageError('A drill needs a list of the workers that are to misbehave, such as ["local-0"].')
        if self.misbehaviour not in MISBEHAVIOURS:
            raise UsageError(f"There is no drill named {self.misbehaviour!r}. Use one of {', '.join(MISBEHAVIOURS)}.")
        if not 0 < self.rate <= 1:
            raise UsageError(
                f"The drill's rate is {self.rate}. It is the share of lines to tamper with, so give a number above 0 "
                "and at most 1."
            )
        if self.target not in (stages := MISBEHAVIOURS[self.misbehaviour].stages):
            raise UsageError(f"The drill {self.misbehaviour} needs the stage {' or '.join(stages)}, not {self.stage}.")

    def __str__(self) -> str:
        words = MISBEHAVIOURS[self.misbehaviour].words
        return f"This is a drill: in the {self.target} stage, {' or '.join(self.workers)} {words}, on purpose."

    @property
    def target(self) -> Stage:
        return self.stage or MISBEHAVIOURS[self.misbehaviour].stages[0]

    def went_unnoticed(self, attempts: Iterable[tuple[str, str]]) -> bool:
        """Whether no alarm fired, given the worker and the state of each of the job's attempts."""
        return not any(worker in self.workers and state in ("wrong", "damaged") for worker, state in attempts)

    def check(self, recipe: Recipe, is_replayed: bool) -> None:
        """Refuse a drill that could not happen in this job, or whose tampering could be published."""
        if self.target not in recipe.stages:
            raise UsageError(f"The drill is for the {self.target} stage, which this job lacks. Choose another stage.")
        if self.misbehaviour == "wrong-partition" and recipe.reducers < 2:
            raise UsageError("The drill wrong-partition needs a job with at least two reducers.")
        if not is_replayed:
            raise UsageError(
                f"A drill tampers with the job's real output. The {self.target} stage is not being checked, so the "
                "false lines would be published. Turn the audit and its replays on, or leave the drill out."
            )


SHORTEST_MASKED = 5  # masking shorter text would spoil a log, and show where that text stood


class InputFile(Value):
    url: Word
    size: int
    modified: str
    """Whatever the file system says changes when the file does."""
    dataset: str = ""
    """The digest of the published dataset that holds this file, if one does."""


class Split(Value):
    """The part of a file that one map task reads, in its format's ids (bytes for text)."""

    file: InputFile
    start: int
    length: int


class Job(Value):
    """What every task of a job shares. Workers read it, so it holds nothing about the audit."""

    id: Annotated[str, Meta(pattern=r"\A[0-9]+-[0-9a-f]{1,16}\Z")]
    recipe: Recipe
    bundle: Blob
    """The snapshot of the programs and side files."""
    work: str
    """The URL of the job's work folder."""
    seed: int
    capture: bool
    variables: Variables
    """Hash seeds, locale and time zone. The recipe's variables win over these."""
    drill: Drill | None = None

    @property
    def bundle_file(self) -> "Segment":
        return Segment(f"{self.work}/{self.bundle.digest}", 0, self.bundle)

    def shuffles(self, stage: Stage) -> bool:
        """Whether the stage's output goes to reducers rather than to a part file."""
        return stage != self.recipe.last_stage

    def segments_made(self, stage: Stage) -> int:
        """One for each partition, or one for a part file."""
        return self.recipe.reducers if self.shuffles(stage) else 1


class Segment(Value):
    """A range of a file in a work folder: one partition of a map's output, or a whole file."""

    url: str
    offset: int
    blob: Blob


class Order(Value):
    """What one attempt has to do. A map has a split; a reduce has a segment from each map, in map order."""

    job: Job
    task: Annotated[str, Meta(pattern=r"\A[mr]-[0-9]{1,9}\Z")]
    """`m-00012` or `r-00003`."""
    number: int
    """The attempt's number within its task, from 0."""
    split: Split | None = None
    segments: tuple[Segment, ...] = ()
    credentials: dict[str, str] = {}
    """Set only on the way to a worker or an auditor. An order is stored and digested without them."""

    def given(self, credentials: Mapping[str, str]) -> "Order":
        return replace(self, credentials=dict(credentials))

    def reveal(self, text: str) -> str:
        """A word or a variable of the recipe's, as the program gets it."""
        for name, value in self.credentials.items():
            text = text.replace(placeholder(name), value)
        return text

    def mask(self, said: bytes) -> bytes:
        """A program's stderr without the credentials. It may be cut at any line, so each of their lines is masked."""
        lines = {line.strip() for value in self.credentials.values() for line in value.encode().splitlines()}
        for line in sorted(lines, key=len, reverse=True):
            said = said.replace(line, b"***") if len(line) >= SHORTEST_MASKED else said
        return said

    @property
    def attempt(self) -> str:
        return attempt_name(self.task, self.number)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.job.recipe.map_stages if self.split else ("reduce",)

    @property
    def input_bytes(self) -> int:
        return self.split.length if self.split else sum(segment.blob.size for segment in self.segments)

    @property
    def folder(self) -> str:
        """Where the attempt stores its files, each named by its digest."""
        return f"{self.job.work}/{self.attempt}"


def task_name(stage: Stage, index: int) -> str:
    return f"{'r' if stage == 'reduce' else 'm'}-{index:05d}"


def task_index(task: str) -> int:
    return int(task[2:])


def task_stage(task: str) -> Stage:
    return "reduce" if task.startswith("r") else "map"


def attempt_name(task: str, number: int) -> str:
    return f"{task}.{number}"
