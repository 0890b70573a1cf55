"""Read-only views of the ledger. None decodes a plan, or more than a few verdicts, so large jobs stay quick."""
