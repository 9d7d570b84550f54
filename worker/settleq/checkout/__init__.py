"""Git working trees of a workspace: updating them to its head, and submitting their changes."""
