"""The command line: it parses arguments, calls `admin` or a client, and renders the result.

Every command is registered at start-up, so whatever is slow to load is imported lazily. Typer
resolves the annotations of a command's parameters, so those must not name a lazy import.
"""
