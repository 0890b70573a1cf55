"""The demonstration from the RAMP paper: how tweets rated films in November and December 2009, in four audited jobs.

An input that is left empty is synthetic; for a real one, give its absolute path. docs/tutorial.md traces the result.
"""

from pathlib import Path

from airflow.sdk import DAG, Asset, Param, task
from movies.generate import generate
from movies.jobs import commands

from airflow_amr.hooks import AmrHook
from airflow_amr.operators import audited_job

INPUTS = {
    "tweets": "Lines of `datetime TAB url TAB text`.",
    "titles": "Lines of `title TAB year`.",
    "positive": "Training sentences, one on each line.",
    "negative": "Training sentences, one on each line.",
}

with DAG(
    "movie_ratings",
    schedule=None,
    doc_md=__doc__,
    tags=["amr"],
    params={name: Param(None, type=["null", "string"], description_md=text) for name, text in INPUTS.items()}
    | {
        "output": Param("movies", type="string", description="A relative path starts in AMR_ROOT, or else AMR_HOME."),
        "released_by": Param(None, type=["null", "integer"], description="Leave out films released after this year."),
    },
):

    @task(multiple_outputs=True)
    def find_paths(params) -> dict[str, str]:
        with AmrHook().get_conn() as amr:
            output = amr.locate(params["output"])
        given = {name: params[name] for name in INPUTS if params[name]}
        synthetic = generate(Path(output, "synthetic")) if len(given) < len(INPUTS) else {}
        return synthetic | given | {"output": output}

    paths = find_paths()
    arguments = commands(**{name: str(paths[name]) for name in (*INPUTS, "output")})
    titles = audited_job(
        "titles",
        streaming_args=arguments["titles"],
        env={"RELEASED_BY": "{{ params.released_by or '' }}"},
        overwrite=True,
    )
    ngrams = audited_job("ngrams", streaming_args=arguments["ngrams"], overwrite=True)
    counts = audited_job("counts", streaming_args=arguments["counts"], overwrite=True)
    ratings = audited_job(
        "ratings", streaming_args=arguments["ratings"], overwrite=True, outlets=[Asset("movie_ratings")]
    )
    paths >> titles >> counts
    paths >> ngrams >> counts >> ratings
