"""Some jobs, with what they read and the jobs that read them, as far as the user may see."""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from airflow_amr.ledger import datasets
from airflow_amr.model.value import Value
from airflow_amr.slice.queries import flow, jobs
from airflow_amr.slice.queries.flow import Source
from airflow_amr.slice.queries.jobs import JobRow

_NEIGHBOURS = 6


class Surroundings(Value):
    """As the ledger has them, before any rights are applied."""

    job: JobRow
    sources: list[Source]
    makers: dict[str, JobRow]
    readers: list[JobRow]


class Node(Value):
    slice: str
    path: str
    job: JobRow | None
    """The job that makes this path. None for a first input, and where the user lacks the right to the job's DAG."""
    focus: bool = False
    files: int = 0
    unaudited: bool = False
    reader: str = ""
    """Of an input: a published job whose records show it."""


class Lineage(Value):
    nodes: dict[str, Node]
    edges: list[tuple[str, str]]
    left_out: int


def surroundings(db: Connection, job: JobRow) -> Surroundings:
    sources = flow.sources(db, job.id)
    readers = jobs.by_id(db, datasets.readers(db, job.dataset) if job.dataset else [])
    newest_first = sorted(readers.values(), key=lambda row: -row.submitted)
    return Surroundings(job, sources, jobs.by_id(db, [each.job_id for each in sources]), newest_first)


def lineage(found: Sequence[tuple[str, Surroundings]], visible: Callable[[str, str], bool]) -> Lineage:
    """`found` pairs each job with its slice's name, and `visible` takes a DAG's id and that name."""
    nodes = {each.job.id: Node(name, each.job.output, each.job, focus=True) for name, each in found}
    made_here = {each.job.dataset: each.job.id for _, each in found if each.job.dataset}
    edges, left_out = dict[tuple[str, str], None](), 0
    for name, each in found:
        readers = [row for row in each.readers if row.state != "superseded" and visible(row.dag_id, name)]
        left_out += len(each.sources[_NEIGHBOURS:]) + len(readers[_NEIGHBOURS:])
        browsable = each.job.id if each.job.state == "published" and each.job.policy else ""
        for source in each.sources[:_NEIGHBOURS]:
            maker = each.makers.get(source.job_id)
            maker = maker if maker and visible(maker.dag_id, name) else None
            key = made_here.get(source.dataset) or (maker.id if maker else source.path)
            nodes.setdefault(key, Node(name, source.path, maker, False, source.files, source.unaudited, browsable))
            edges[key, each.job.id] = None
        for reader in readers[:_NEIGHBOURS]:
            nodes.setdefault(reader.id, Node(name, reader.output, reader))
            edges[each.job.id, reader.id] = None
    return Lineage(nodes, list(edges), left_out)
