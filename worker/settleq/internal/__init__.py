"""Generic building blocks that know nothing of the protocol."""
