"""The SQL ledger. All of settleq's SQL is in this package."""
