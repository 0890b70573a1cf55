"""The slice's SQL record of jobs, receipts, verdicts, workers and datasets."""
