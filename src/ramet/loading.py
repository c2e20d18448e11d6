"""Finding a user's own code by name: `module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.core.errors import InputError, describe, suggest

IN_MEMORY = "python object: "
"""How a stored config names something that was passed from a script and cannot be imported."""


