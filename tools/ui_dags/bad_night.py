"""A run with something to look at: a worker that miscounts, and then a program whose output cannot be checked.

It reads the tweets that movie_ratings makes, so run that first.
"""

from airflow.sdk import DAG, task

from airflow_amr.operators import audited_job

with DAG("bad_night", schedule=None, doc_md=__doc__, tags=["amr"]):
    count = audited_job(
        "count",
        input_paths="movies/synthetic/tweets.txt",
        output_path="bad_night/counts",
        mapper="python3 mapper.py",
        reducer="python3 reducer.py",
        files=["bad_night/mapper.py", "word_count/reducer.py"],
        num_maps=3,
        num_reducers=2,
        online=True,
        overwrite=True,
    )
    sample = audited_job(
        "sample",
        input_paths=count.output,
        output_path="bad_night/sample",
        mapper="python3 sample.py",
        files=["bad_night/sample.py"],
        num_reducers=0,
        overwrite=True,
    )

    @task
    def report(published: str) -> str:
        return published

    report(sample.output)
