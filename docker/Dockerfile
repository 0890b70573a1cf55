# One image for Airflow and for every Hadoop server, so that workers and auditors have the same Python.
FROM python:3.11-slim-bookworm

# gcc and the Kerberos headers build the HDFS provider's dependencies. YARN watches containers with procps.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libkrb5-dev maven openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/airflow-amr
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY airflow_amr airflow_amr
RUN pip install --no-cache-dir --constraint constraints.txt '.[hdfs,postgres]'

RUN useradd --create-home amr
USER amr
ENV AIRFLOW_HOME=/home/amr/airflow \
    AMR_CLUSTER_HOME=/home/amr/cluster \
    AMR_CLUSTER_MASTER=hadoop \
    HADOOP_CONF_DIR=/home/amr/cluster/conf \
    PATH=/home/amr/cluster/bin:$PATH

# The same jars and configuration as `make cluster`, but for the master's host name.
COPY tools/__init__.py tools/
COPY tools/cluster tools/cluster
RUN python -m tools.cluster jars && rm -rf ~/.m2 && mkdir "$AIRFLOW_HOME" "$AMR_CLUSTER_HOME/data"

COPY dags dags
CMD ["airflow", "standalone"]
