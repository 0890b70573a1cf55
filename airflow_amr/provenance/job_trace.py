"""One step of a trace: across one job, between the lines of its parts and the records of its input files."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from airflow_amr.model.job import task_index
from airflow_amr.provenance.index import MergeIndex, positions_of, rows_printed_by, units_that_printed, values_at
from airflow_amr.provenance.published import PublishedJob, TaskStage
from airflow_amr.provenance.ranges import Candidates, Ranges
from airflow_amr.provenance.refined_spans import Spans

Direction = Literal["backward", "forward"]
_Refine = Callable[[TaskStage, Direction, Candidates], Spans | None]
"""The best spans to be had of a wide stage, for tracing these rows backward or these units forward."""


class SpanUse(NamedTuple):
    """A use of a stage's recorded spans. Rows are numbered as they are stored."""

    stage: TaskStage
    units: Ranges
    rows: Ranges


class JobTrace:
    def __init__(self, job: PublishedJob, refine: _Refine = lambda *_: None) -> None:
        self._job, self._refine = job, refine
        self.uses: list[SpanUse] = []
        """What a replay has yet to confirm."""
        self.headers: set[int] = set()
        """The maps that treated their first record as a header."""
        self.wide: list[TaskStage] = []
        """The stages that made the answer inexact."""
        self.met_wide_stage = self.left_out_rows = self.left_from_header = False

    def back(self, lines: Mapping[int, Candidates]) -> dict[int, Candidates]:
        """From lines by part to records by input file."""
        job, records = self._job, defaultdict(list)
        units = {}
        for part, rows in lines.items():
            stage = job.tasks[job.manifest.parts[part].task][-1]
            units[stage] = self._units(stage, rows)
        for mapper, found in self._records(units, MergeIndex.rows_in).items():
            file, first = job.map_starts[task_index(mapper.attempt.task)]
            records[file].append(found.shifted(first))
        return {file: Candidates.union(sets) for file, sets in records.items()}

    def ends_of(self, groups: Mapping[TaskStage, Ranges]) -> dict[TaskStage, Ranges]:
        """By mapper, the records that made these groups, or of a large group those that made its ends."""

        def ends(merge: MergeIndex, chosen: Ranges) -> Ranges:
            found = merge.ends_of(chosen)
            self.left_out_rows |= len(found) < len(merge.rows_in(chosen))
            return found

        found = self._records({stage: Candidates.exactly(each) for stage, each in groups.items()}, ends)
        return {mapper: records.possible for mapper, records in found.items()}

    def _records(
        self, units: Mapping[TaskStage, Candidates], rows_in: Callable[[MergeIndex, Ranges], Ranges]
    ) -> dict[TaskStage, Candidates]:
        """From the units of any stages to those of the mappers."""
        job, shuffled, records = self._job, defaultdict(list), {}
        for index, (reducer,) in enumerate(job.reduces):
            if groups := units.get(reducer):
                merge = MergeIndex(reducer.provenance, len(job.maps))
                addresses, edges = groups.through(partial(rows_in, merge)), merge.edges
                for origin in np.flatnonzero(addresses.possible.touches(edges[:-1], edges[1:])).tolist():
                    start = job.maps[origin][-1].provenance["partition_start"][index]
                    shuffled[origin].append(addresses.window(edges[origin], edges[origin + 1]).shifted(start))
        for index, (mapper, *combiners) in enumerate(job.maps):
            if index in shuffled or any(stage in units for stage in (mapper, *combiners)):
                rows = Candidates.union(shuffled[index])
                for combiner in combiners:
                    groups = Candidates.union([self._units(combiner, rows), units.get(combiner, Candidates())])
                    rows = groups.through(partial(rows_in, MergeIndex(combiner.provenance, 1)))
                if found := units.get(mapper) or self._units(mapper, rows):
                    records[mapper] = found
        return records

    def forward(self, records: Mapping[int, Candidates]) -> dict[int, Candidates]:
        """From records by input file to lines by part."""
        job, printed = self._job, {}
        for index, (file, first) in job.map_starts.items():
            mapper, *combiners = job.maps[index]
            if file in records and (units := records[file].window(first, first + mapper.finding.units)):
                rows = self._rows(mapper, units)
                for combiner in combiners:
                    rows = self._rows(combiner, rows.through(MergeIndex(combiner.provenance, 1).groups_of))
                printed[mapper.attempt.task] = rows
        if job.reduces:
            printed = self._reduced({task_index(task): rows for task, rows in printed.items()})
        return {job.part_of[task]: rows for task, rows in printed.items() if rows}

    def _reduced(self, shuffled: Mapping[int, Candidates]) -> dict[str, Candidates]:
        job, by_partition, printed = self._job, defaultdict(list), {}
        for origin, rows in shuffled.items():
            starts = job.maps[origin][-1].provenance["partition_start"].read()
            for partition in np.flatnonzero(rows.possible.touches(starts[:-1], starts[1:])).tolist():
                by_partition[partition].append((origin, rows.window(starts[partition], starts[partition + 1])))
        for partition, pieces in sorted(by_partition.items()):
            (reducer,) = job.reduces[partition]
            merge = MergeIndex(reducer.provenance, len(job.maps))
            addresses = Candidates.union(rows.shifted(merge.edges[origin]) for origin, rows in pieces)
            printed[reducer.attempt.task] = self._rows(reducer, addresses.through(merge.groups_of))
        return printed

    def _units(self, stage: TaskStage, rows: Candidates) -> Candidates:
        """The units that made these rows, which are numbered as they are stored."""
        if not rows:
            return rows
        source = stage.provenance.get("source")
        found = rows.through(partial(values_at, source)) if source else rows
        if _is_one_span(stage):
            return self._across_wide(stage, "backward", found)
        units = found if source else rows.through(partial(units_that_printed, stage.provenance["bounds"]))
        if units and stage.finding.context:
            self.headers.add(task_index(stage.attempt.task))
        if stage.finding.units:
            self.uses.append(SpanUse(stage, units.possible, rows.possible))
        return units

    def _rows(self, stage: TaskStage, units: Candidates) -> Candidates:
        if not units:
            return units
        source = stage.provenance.get("source")
        if _is_one_span(stage):
            found = self._across_wide(stage, "forward", units) if stage.rows else Candidates()
            return found.through(partial(positions_of, source)) if source else found
        if stage.finding.context and units.possible.starts[0] == 0:
            return self._from_header(stage)
        if not stage.rows:
            rows = Candidates()
        else:
            rows = units.through(
                partial(positions_of, source) if source else partial(rows_printed_by, stage.provenance["bounds"])
            )
        self.uses.append(SpanUse(stage, units.possible, rows.possible))
        return rows

    def _from_header(self, mapper: TaskStage) -> Candidates:
        self.headers.add(task_index(mapper.attempt.task))
        self.met_wide_stage = self.left_from_header = True
        return Candidates(Ranges.between(0, mapper.rows))

    def _across_wide(self, stage: TaskStage, direction: Direction, start: Candidates) -> Candidates:
        backward, self.met_wide_stage = direction == "backward", True
        everything = Ranges.between(0, stage.finding.units if backward else stage.rows)
        if stage.finding.units == 1:
            return start.through(lambda _: everything)
        found = Candidates(everything)
        if spans := self._refine(stage, direction, start):
            found = spans.back(start) if backward else spans.forward(start)
            if spans.has_header and not backward and start.possible.starts[0] == 0:
                return self._from_header(stage)
            if spans.has_header and backward:
                self.headers.add(task_index(stage.attempt.task))
        if start.exact and not found.exact:
            self.wide.append(stage)
        return found


def _is_one_span(stage: TaskStage) -> bool:
    """Version 1 names no reading, and could take the first row of a reducer's only group for a heading."""
    finding = stage.finding
    return stage.is_wide or (finding.stage == "reduce" and finding.units == 1 and not finding.reading)
