"""The subcommands. Each parses its arguments, calls a service and renders the result."""
