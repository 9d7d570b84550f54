"""The service layer behind every operator front end.

Its functions hold all policy, return frozen structs, and neither print nor prompt. A bulk change
has two steps, so that a front end can ask for confirmation between them: a plan that counts what
would be affected, and its execution.

Any function that uses the database or Redis raises `UnavailableError` if that is unreachable, and
`SetupError` if the settings or the schema version are wrong.
"""
