"""Read-only queries for operators: workspace status, the fact log and episodes."""
