"""A published job as a trace sees it: its stages' indexes, its input files and its parts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

from airflow_amr.model.job import InputFile, Split
from airflow_amr.model.manifest import METADATA_FOLDER, OPTIONS_IN_LEDGER, AcceptedAttempt
from airflow_amr.model.recipe import Format, Recipe
from airflow_amr.model.verdict import StageFinding
from airflow_amr.provenance.files import IndexedSplit, PagedFile
from airflow_amr.provenance.index import ProvenanceIndex, open_index
from airflow_amr.provenance.refined_spans import SavedRefinements
from airflow_amr.storage.datasets import Dataset
from airflow_amr.storage.filesystems import Storage, real_url
from airflow_amr.storage.formats import output_format
from airflow_amr.support.byte_strings import Ints


@dataclass(eq=False)
class TaskStage:
    """One stage of one accepted attempt."""

    job: "PublishedJob"
    attempt: AcceptedAttempt
    finding: StageFinding

    @property
    def name(self) -> str:
        return f"{self.attempt.task}.{self.finding.stage}"

    @property
    def _widened(self) -> ProvenanceIndex | None:
        return self.job.saved.get(f"{self.name}.widened") if self.finding.exact else None

    @property
    def is_wide(self) -> bool:
        """Whether it is one span: as the audit left it, or because a trace has disproved its recorded spans."""
        return not self.finding.exact or self._widened is not None

    def widen(self, emission_numbers: Ints | None) -> None:
        """A shuffled map needs the emission number of each of its stored rows."""
        self.job.saved.put(f"{self.name}.widened", {} if emission_numbers is None else {"source": [emission_numbers]})

    @cached_property
    def _recorded(self) -> ProvenanceIndex:
        assert self.finding.provenance
        return open_index(self.job.storage, self.job.dataset.provenance, self.finding.provenance)

    @property
    def provenance(self) -> ProvenanceIndex:
        return self._recorded | (self._widened or {})

    @cached_property
    def rows(self) -> int:
        manifest = self.job.manifest
        if "partition_start" in self.provenance:
            return self.provenance["partition_start"][-1]
        part = self.job.part_of.get(self.attempt.task)
        return 0 if part is None else manifest.parts[part].rows


class Input(NamedTuple):
    file: InputFile
    paged: PagedFile
    maps: list[list[int]]
    """For each split, the maps that read it: several if the file was named twice."""


class PublishedJob:
    def __init__(
        self, storage: Storage, dataset: Dataset, recipe: Callable[[str], Recipe], *, replaced: bool = False
    ) -> None:
        """`recipe` looks a job's recipe up in the ledger, by the job's id."""
        self.storage, self._recipe = storage, recipe
        self.dataset, self.manifest, self.replaced = dataset, dataset.manifest, replaced
        self.name = self.manifest.name
        self.id, self.audited = self.manifest.job.id, self.manifest.policy is not None
        self.output = self.manifest.output if replaced else dataset.metadata.removesuffix(f"/{METADATA_FOLDER}")
        """Where the parts are, which is not where they were published if they have been moved."""
        self.saved = SavedRefinements(storage, self.manifest.audit_folder)
        self.part_of = {part.task: index for index, part in enumerate(self.manifest.parts)}
        self.tasks = {
            attempt.task: [TaskStage(self, attempt, finding) for finding in attempt.stages]
            for attempt in self.manifest.attempts
        }
        self.maps = [self.tasks[attempt.task] for attempt in self.manifest.attempts if attempt.split]
        self.reduces = [self.tasks[attempt.task] for attempt in self.manifest.attempts if not attempt.split]

    def part_read_as(self, file: InputFile) -> int | None:
        """The part that a later job's input file was, even if it was read through a link that has gone."""
        name = real_url(file.url).rpartition("/")[2]
        sized = {index: part for index, part in enumerate(self.manifest.parts) if part.blob.size == file.size}
        named = [index for index, part in sized.items() if part.name == name]
        found = named or [index for index, part in sized.items() if part.modified == file.modified]
        return found[0] if len(found) == 1 else None

    def _format(self, side: Literal["input_format", "output_format"]) -> Format:
        format: Format = getattr(self.manifest.job.recipe, side)
        return getattr(self._recipe(self.id), side) if format.options == OPTIONS_IN_LEDGER else format

    @cached_property
    def parts(self) -> list[PagedFile]:
        reader, parts = output_format(self._format("output_format")).reader, []
        for part in self.manifest.parts:
            assert part.pages
            file = InputFile(f"{self.output}/{part.name}", part.blob.size, part.modified, self.dataset.digest)
            whole = Split(file, 0, max(file.size, part.rows))  # whether its ids count bytes or rows
            pages = partial(open_index, self.storage, self.dataset.provenance, part.pages)
            parts.append(PagedFile(self.storage, file.url, reader, [IndexedSplit(whole, part.rows, pages)]))
        return parts

    @cached_property
    def inputs(self) -> list[Input]:
        """In order of URL."""
        readers: dict[InputFile, dict[Split, list[int]]] = {}
        for index, attempt in enumerate(self.manifest.attempts):
            if attempt.split:
                readers.setdefault(attempt.split.file, {}).setdefault(attempt.split, []).append(index)
        inputs, format = [], self._format("input_format")
        for file in sorted(readers, key=lambda file: file.url):
            splits = sorted(readers[file], key=lambda split: split.start)
            maps = [readers[file][split] for split in splits]
            indexed_splits = [
                _indexed_split(split, self.maps[each[0]][0]) for split, each in zip(splits, maps, strict=True)
            ]
            inputs.append(Input(file, PagedFile(self.storage, file.url, format, indexed_splits), maps))
        return inputs

    @cached_property
    def map_starts(self) -> dict[int, tuple[int, int]]:
        """For each map, the index of its input file and the number there of its first record."""
        return {
            map_index: (index, int(first))
            for index, each in enumerate(self.inputs)
            for maps, first in zip(each.maps, each.paged.edges, strict=False)
            for map_index in maps
        }


def _indexed_split(split: Split, mapper: TaskStage) -> IndexedSplit:
    return IndexedSplit(split, mapper.finding.units, lambda: mapper.provenance)
