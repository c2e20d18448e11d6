"""Train language-model agents by reinforcement learning on rewards that a program can check.

The names here and in `ramet.rewards`, `ramet.envs` and `ramet.tools` are the public API. The other
modules may change.
"""

from ramet.commands.api import (
    ask,
    check,
    evaluate,
    export,
    export_data,
    padded,
    sample,
    score,
    serve,
    train,
    view,
)
from ramet.core.env import Env, Step
from ramet.core.errors import BrokenTask, InputError
from ramet.core.message import Message
from ramet.core.score import Score
from ramet.core.store import read_trees
from ramet.core.task import Task
from ramet.core.tree import Episode, Tree, Turn
from ramet.core.version import VERSION
from ramet.data.tasks import read_tasks

__version__ = VERSION

__all__ = [
    "BrokenTask",
    "Env",
    "Episode",
    "InputError",
    "Message",
    "Score",
    "Step",
    "Task",
    "Tree",
    "Turn",
    "ask",
    "check",
    "evaluate",
    "export",
    "export_data",
    "padded",
    "read_tasks",
    "read_trees",
    "sample",
    "score",
    "serve",
    "train",
    "view",
]
