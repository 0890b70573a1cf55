"""The operators. Parsing a DAG that uses them imports neither pyarrow nor the ledger."""

from airflow_amr.operators.audit import AuditOperator, audited_job
from airflow_amr.operators.streaming import StreamingMapReduceOperator

__all__ = ["AuditOperator", "StreamingMapReduceOperator", "audited_job"]
