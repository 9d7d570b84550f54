"""The built-in tools as pure functions from a base's tree entries to changes."""
