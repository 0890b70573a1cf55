"""Decides which wide stages are refined, and keeps the results."""

from airflow_amr.provenance.crossing import Direction
from airflow_amr.provenance.published import TaskStage
from airflow_amr.provenance.runs import Reach
from airflow_amr.provenance.spans import Spans


class Refiner:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def close(self) -> None:
        pass

    def spans(self, stage: TaskStage, direction: Direction, asked: Reach) -> Spans | None:
        return Spans.load(stage.refinement)

    def why_wide(self, stage: TaskStage) -> str:
        return "its spans have not been refined"
