"""The wire format: values, commands, replies, limits, strict decoding and proofs."""
