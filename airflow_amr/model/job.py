"""A submitted job and the orders that its tasks are given."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from airflow_amr.model.drill import Drill
from airflow_amr.model.recipe import Recipe, Variables, Word, placeholder
from airflow_amr.model.value import Blob, Stage, Value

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
