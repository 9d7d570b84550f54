"""Owners, which run admitted operations and settle them.

`operation` is the run-once API for any storage. The other modules are the owner of a Git
repository: `service` is its process, and `workspace_owner` the state of one workspace.
"""
