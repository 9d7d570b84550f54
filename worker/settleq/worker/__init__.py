"""The RQ worker, which leases batches of jobs, applies them to the ledger, and replies."""
