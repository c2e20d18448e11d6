"""What a run on a database works out before it starts: its own pairs, and its shared tables."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ramet.core.errors import InputError
from ramet.core.task import MADE_BY, MAKER, Task
from ramet.data.pairs.file import USUAL_COUNT, write_pairs
from ramet.data.sql.catalog import gold_query
from ramet.rollout.episode_spec import EpisodeSpec
from ramet.runs.display import Display
from ramet.runs.folder import MADE_PAIRS, new_folder
from ramet.runtime.job.job import Job
from ramet.runtime.registry.envs import databases_of
from ramet.runtime.registry.sql import Databases

if TYPE_CHECKING:
    from ramet.data.pairs.make import Pair

log = logging.getLogger(__name__)

HEADER = ("question", "query", MADE_BY)
_SHARED_FROM, _GOLDS_READ = 0.03, 1000
"""A table is shared if this share of the gold queries use it."""


def made_pairs(job: Job, count: int, display: Display, *, unworded: bool = False) -> list["Pair"]:
    """With `unworded`, a logged query for which the rules have no question is kept without one."""
    # sqlglot takes a while to import.
    from ramet.data.pairs.make import MOST_SECONDS, PairMaker
    from ramet.data.pairs.query_log import read_log

    config = job.with_database
    logged = read_log(Path(config.sql.query_log).expanduser()) if config.sql.query_log else []
    databases, pairs = databases_of(config), []
    if not (database := databases.catalog.db):
        raise InputError("pairs are made from one database: give it with --db")
    maker = PairMaker(databases.context(database).commented, databases.limits, config.task_seed)
    with display.bar("making pairs") as progress:
        for pair in maker.pairs(count, logged, unworded=unworded):
            pairs.append(pair)
            progress(len(pairs) / count, f"{len(pairs):,}")
    if not pairs:
        raise InputError(f"no pair could be made, as no query on {database} returned any rows")
    if len(pairs) < count:
        cause = f"in {MOST_SECONDS} s" if maker.is_out_of_time else "from so small a database"
        log.warning("Only %s pairs of %s could be made %s.", f"{len(pairs):,}", f"{count:,}", cause)
    return pairs


def with_made_pairs(job: Job, display: Display, *, stored: bool) -> Job:
    """The job, with the pairs that it should make. If `stored`, they are a file in its folder."""
    config = job.config
    has_data = bool(config.data or config.only_conversations)
    asked = config.sql.query_log or (config.env == "sql" and config.db and not has_data)
    count = USUAL_COUNT * bool(asked) if config.sql.make_pairs is None else config.sql.make_pairs
    if not count or any(
        Path(name or "").name == MADE_PAIRS for name in (config.data, *config.more_data)
    ):
        return job

    def rows() -> list[tuple[str, str, str]]:
        return [(p.question, p.query, MAKER) for p in made_pairs(job, count, display)]

    if not stored:
        made: Any = [dict(zip(HEADER, row, strict=True)) for row in rows()]
        return replace(job, objects={**job.objects, "made_pairs" if has_data else "data": made})
    if config.out and (file := Path(config.out).expanduser() / MADE_PAIRS).is_file():
        display.say(f"The pairs that are already in {file} are used.")
    else:
        made = rows()
        write_pairs(file := new_folder(config.out, job.name) / MADE_PAIRS, HEADER, made)
        display.say(f"{len(made):,} pairs were made from the database, and are in {file}")
    place = {"more_data": (*config.more_data, str(file))} if has_data else {"data": str(file)}
    return job.changed(out=str(file.parent), **place)


def with_shared_tables(job: Job, spec: EpisodeSpec, training: list[Task]) -> Job:
    """Of a schema that is too large to show, every question gets the tables most often used."""
    databases, sql = spec.make_env, job.config.sql
    if not isinstance(databases, Databases) or not (database := databases.catalog.db):
        return job
    if sql.shared_tables or not (context := databases.context(database)).is_too_large:
        return job
    from ramet.data.sql.usage import columns_used

    # People's questions say which tables matter, and made ones are spread over all of them.
    asked = [task for task in training if not task.is_made] or training
    golds = [gold for task in asked[:: 1 + len(asked) // _GOLDS_READ] if (gold := gold_query(task))]
    uses = Counter(table for gold in golds for table in columns_used(gold, database))
    often = [
        t
        for t, n in uses.most_common()
        if n >= _SHARED_FROM * len(golds) and t in context.schema.tables
    ]
    if not (shared := tuple(context.fitting_as_shared(often))):
        return job
    return job.changed(sql=sql.model_copy(update={"shared_tables": shared}))
