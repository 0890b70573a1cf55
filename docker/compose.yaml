# Airflow, PostgreSQL and a three-node Hadoop, for trying things out. See docs/cluster.md.
# Hadoop takes no password here, so only Airflow is published, and only on loopback.
name: airflow-amr

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password of letters and digits}
    configs:
      - source: ledger
        target: /docker-entrypoint-initdb.d/ledger.sql
    healthcheck:
      test: [CMD, pg_isready, --host=localhost, --username=airflow]
      interval: 5s
    networks: [ledger]
    volumes: [postgres:/var/lib/postgresql/data]

  hadoop:
    <<: *image
    hostname: hadoop
    command: python -m tools.cluster serve namenode datanode resourcemanager history
    networks: [cluster]
    volumes: [hdfs:/home/amr/cluster/data]

  node1:
    <<: *image
    hostname: node1
    command: python -m tools.cluster serve node1
    networks: [cluster]

  node2:
    <<: *image
    hostname: node2
    command: python -m tools.cluster serve node2
    networks: [cluster]

  node3:
    <<: *image
    hostname: node3
    command: python -m tools.cluster serve node3
    networks: [cluster]

  airflow:
    <<: *image
    depends_on:
      postgres: { condition: service_healthy }
      hadoop: { condition: service_started }
    environment:
      AIRFLOW__CORE__DAGS_FOLDER: /opt/airflow-amr/dags
      AIRFLOW__CORE__LOAD_EXAMPLES: "false"
      AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://airflow:${POSTGRES_PASSWORD}@postgres/airflow
      AIRFLOW_CONN_AMR_LEDGER: postgres://airflow:${POSTGRES_PASSWORD}@postgres/ledger
      AIRFLOW_CONN_WEBHDFS_DEFAULT: webhdfs://amr@hadoop:9870
      AIRFLOW_CONN_AMR_HADOOP: >-
        {"conn_type": "amr", "extra": {"engine": "hadoop", "user": "worker", "ledger_conn_id": "amr_ledger"}}
    networks: [cluster, ledger]
    ports: ["127.0.0.1:8080:8080"]
    volumes: [airflow:/home/amr/airflow]

configs:
  ledger:
    content: CREATE DATABASE ledger;

# Workers cannot reach the ledger.
networks:
  cluster:
  ledger:

volumes:
  airflow:
  hdfs:
  postgres:
