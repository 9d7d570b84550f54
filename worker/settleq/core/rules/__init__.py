"""The rules that decide which facts a command records, one module for each command family.

`dispatch.decide_command` is the entry point. Each `apply_*` function takes the `workspace` to
update, the `command`, and as needed its validated `request`, the owners' `keyring` and the time
`now`. A command is adopted if it is a retry of one that is already recorded.

A rule runs its checks in the order in which the protocol lists rejections, and records nothing
until all have passed. So a rejected command leaves the workspace unchanged. Any rule can raise
`CorruptError`, which `decide_command` converts to a rejection.
"""
