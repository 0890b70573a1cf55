"""Audited, traced Hadoop Streaming jobs for Apache Airflow.

Workers import this package without Airflow, so it imports nothing itself.
"""

__version__ = "0.1.0"
