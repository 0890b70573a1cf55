"""A job's inputs, output and verdicts in OpenLineage's terms. Only its provider calls this."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from airflow.providers.openlineage.extractors import OperatorLineage
from openlineage.client.event_v2 import InputDataset, OutputDataset
from openlineage.client.facet_v2 import data_quality_assertions_dataset as quality
from openlineage.client.facet_v2 import dataset_version_dataset as versions
from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics

from airflow_amr.driver.report import Report
from airflow_amr.model.manifest import folder_of_dataset
from airflow_amr.storage.filesystems import split_origin


def lineage(reports: Sequence[Report]) -> Any:
    inputs = [dataset for report in reports for dataset in (*_inputs(report), *_audited(report))]
    return OperatorLineage(inputs=list(inputs), outputs=[_output(report) for report in reports])


def _name(url: str) -> tuple[str, str]:
    origin, path = split_origin(url)
    return (origin, path.lstrip("/")) if origin else ("file", path)


def _inputs(report: Report) -> Iterator[InputDataset]:
    """A folder stands for its files if it is a published dataset, or if the job read several of them."""
    files: dict[tuple[str, str], set[str]] = defaultdict(set)
    for split in report.record.plan.splits:
        files[split.file.url.rpartition("/")[0], split.file.dataset].add(split.file.url)
    for side in report.record.plan.side_inputs:
        if side.dataset:  # the rest are mostly the job's own programs
            files[folder_of_dataset(side.url), side.dataset].add(side.url)
    for (folder, digest), urls in files.items():
        facets = {"version": versions.DatasetVersionDatasetFacet(digest)} if digest else {}
        yield InputDataset(*_name(folder if digest or len(urls) > 1 else min(urls)), facets=dict(facets))


def _output(report: Report) -> OutputDataset:
    name, dataset = _name(report.record.plan.output), report.dataset
    if not dataset:
        return OutputDataset(*name)
    size = statistics.OutputStatisticsOutputDatasetFacet(rowCount=dataset.rows, size=dataset.bytes)
    version = versions.DatasetVersionDatasetFacet(dataset.digest)
    return OutputDataset(*name, facets={"version": version}, outputFacets={"outputStatistics": size})


def _audited(report: Report) -> Iterator[InputDataset]:
    """OpenLineage puts assertions on what a check reads, and that is the job's output."""
    if report.record.state in ("running", "staged") or not any(each.verdict for each in report.attempts):
        return
    wrong = sorted({each.worker for each in report.attempts if each.state == "wrong"})
    assertions = [
        quality.Assertion("amr_audit_passed", report.published, severity="error", actual=report.record.state),
        quality.Assertion("amr_no_wrong_attempt", not wrong, severity="warn", actual=", ".join(wrong) or None),
    ]
    facet = quality.DataQualityAssertionsDatasetFacet(assertions)
    yield InputDataset(*_name(report.record.plan.output), inputFacets={"dataQualityAssertions": facet})
