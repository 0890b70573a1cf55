"""The amr command. Nothing here imports Airflow."""
