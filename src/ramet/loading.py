"""Finding a user's own code by name: `module:name` or `file.py:name`."""

IN_MEMORY = "python object: "
"""How a stored config names something that was passed from a script and cannot be imported."""
