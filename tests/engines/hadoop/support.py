from airflow_amr.model.job import Job
from airflow_amr.model.recipe import Program, Recipe
from airflow_amr.model.value import Blob

DIGEST = "ab" * 32
JOB = Job("job", Recipe(Program()), Blob(DIGEST, 0), "hdfs://nn/work", 0, True, {})
