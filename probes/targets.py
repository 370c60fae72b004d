"""Which modules are watched, and the function that each is handed to once it is imported.

Read by every wrapped process as it starts, so it imports nothing.
"""

TARGETS: dict[str, str] = {}
