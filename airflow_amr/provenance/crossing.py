"""One step of a trace: across one job, between the lines of its parts and the records of its input files."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

import numpy as np

from airflow_amr.model.job import task_index
from airflow_amr.provenance.published import PublishedJob, TaskStage
from airflow_amr.provenance.runs import Reach, Runs
from airflow_amr.provenance.spans import Spans
from airflow_amr.provenance.trails import Merge, positions_of, rows_printed_by, units_that_printed, values_at

Direction = Literal["backward", "forward"]
Refine = Callable[[TaskStage, Direction, Reach], Spans | None]
"""The best spans to be had of a wide stage, for tracing these rows backward or these units forward."""


class Crossing:
    def __init__(self, job: PublishedJob, refine: Refine) -> None:
        self._job, self._refine = job, refine
        self.headers: set[int] = set()
        """The maps whose first record was context to the step."""
        self.wide: list[TaskStage] = []
        """The stages that made the step inexact."""

    def back(self, lines: Mapping[int, Reach]) -> dict[int, Reach]:
        """From lines by part to records by input file."""
        job, printed, records = self._job, defaultdict(list), defaultdict(list)
        for part, rows in lines.items():
            index = task_index(job.manifest.parts[part].task)
            if not job.reduces:
                printed[index].append(rows)
            elif groups := self._units(job.reduces[index][0], rows):
                merge = Merge(job.reduces[index][0].trail, len(job.maps))
                addresses, edges = groups.through(merge.rows_in), merge.edges
                for origin in np.flatnonzero(addresses.possible.touches(edges[:-1], edges[1:])).tolist():
                    start = job.maps[origin][-1].trail["partition_start"][index]
                    printed[origin].append(addresses.window(edges[origin], edges[origin + 1]).shifted(start))
        for index, reaches in sorted(printed.items()):
            rows, (mapper, *combiners) = Reach.union(reaches), job.maps[index]
            for combiner in combiners:
                rows = self._units(combiner, rows).through(Merge(combiner.trail, 1).rows_in)
            if units := self._units(mapper, rows):
                file, first = job.places[index]
                records[file].append(units.shifted(first))
        return {file: Reach.union(reaches) for file, reaches in records.items()}

    def forward(self, records: Mapping[int, Reach]) -> dict[int, Reach]:
        """From records by input file to lines by part."""
        job, printed = self._job, {}
        for index, (file, first) in job.places.items():
            mapper, *combiners = job.maps[index]
            if file in records and (units := records[file].window(first, first + mapper.finding.units)):
                rows = self._rows(mapper, units)
                for combiner in combiners:
                    rows = self._rows(combiner, rows.through(Merge(combiner.trail, 1).groups_of))
                printed[mapper.attempt.task] = rows
        if job.reduces:
            printed = self._reduced({task_index(task): rows for task, rows in printed.items()})
        return {job.part_of[task]: rows for task, rows in printed.items() if rows}

    def _reduced(self, shuffled: Mapping[int, Reach]) -> dict[str, Reach]:
        job, by_partition, printed = self._job, defaultdict(list), {}
        for origin, rows in shuffled.items():
            starts = job.maps[origin][-1].trail["partition_start"].read()
            for partition in np.flatnonzero(rows.possible.touches(starts[:-1], starts[1:])).tolist():
                by_partition[partition].append((origin, rows.window(starts[partition], starts[partition + 1])))
        for partition, pieces in sorted(by_partition.items()):
            (reducer,) = job.reduces[partition]
            merge = Merge(reducer.trail, len(job.maps))
            addresses = Reach.union(rows.shifted(merge.edges[origin]) for origin, rows in pieces)
            printed[reducer.attempt.task] = self._rows(reducer, addresses.through(merge.groups_of))
        return printed

    def _units(self, stage: TaskStage, rows: Reach) -> Reach:
        """The units that made these rows, which are numbered as they are stored."""
        if not rows:
            return rows
        if source := stage.trail.get("source"):
            rows = rows.through(partial(values_at, source))
        if not stage.finding.exact:
            return self._across_wide(stage, "backward", rows)
        units = rows if source else rows.through(partial(units_that_printed, stage.trail["bounds"]))
        if units and stage.finding.context:
            self.headers.add(task_index(stage.attempt.task))
        return units

    def _rows(self, stage: TaskStage, units: Reach) -> Reach:
        if not units:
            return units
        if stage.finding.context and units.possible.starts[0] == 0:
            self.headers.add(task_index(stage.attempt.task))
        if not stage.rows:
            return Reach()
        source = stage.trail.get("source")
        if not stage.finding.exact:
            units = self._across_wide(stage, "forward", units)
        elif not source:
            return units.through(partial(rows_printed_by, stage.trail["bounds"]))
        return units.through(partial(positions_of, source)) if source else units

    def _across_wide(self, stage: TaskStage, direction: Direction, asked: Reach) -> Reach:
        backward = direction == "backward"
        everything = Runs.between(0, stage.finding.units if backward else stage.rows)
        if stage.finding.units == 1:
            return asked.through(lambda _: everything)
        found = Reach(everything)
        if spans := self._refine(stage, direction, asked):
            found = spans.back(asked) if backward else spans.forward(asked)
            if spans.has_header and (backward or asked.possible.starts[0] == 0):
                self.headers.add(task_index(stage.attempt.task))
        if asked.exact and not found.exact:
            self.wide.append(stage)
        return found
