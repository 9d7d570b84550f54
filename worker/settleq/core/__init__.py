"""Facts and the pure rules. Nothing in this package does I/O or reads a clock.

`rules` decides which facts a command records, and records them in a `WorkspaceAggregate`.
`reducer` computes the workspace state that follows each fact. `operation_state` and
`episode_state` define the two state machines. Live commands, dry runs, `verify` and `rebuild` all
run this code.
"""
