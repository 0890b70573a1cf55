"""The hook that opens a slice from an Airflow connection."""
