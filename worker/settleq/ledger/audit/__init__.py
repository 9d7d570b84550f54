"""`verify` and `rebuild`: replay every fact, and compare the result with the stored rows."""
