"""The queries that list and count. Each names its index, since SQLite keeps no statistics."""

import sqlite3
from dataclasses import replace

from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.listing import FEW_IDS, PERIOD, periods
from perdure_sidecar.stores.protocol import Counts, Grouping, Intervals, Position, Query, Tally
from perdure_sidecar.stores.sqlite.reader import SUMMARY, Reader
from perdure_sidecar.stores.sqlite.schema import ENDS_INDEX, IN_ENDS_INDEX, has_ends_index

_BY_ID = "perdure_instances INDEXED BY sqlite_autoindex_perdure_instances_1"
_RUNS = "perdure_instances INDEXED BY perdure_instances_runs"
_PERIODS = "perdure_instances INDEXED BY perdure_instances_periods"
_CHILDREN = "perdure_instances INDEXED BY perdure_instances_children"
_STALLED = "perdure_instances INDEXED BY perdure_instances_stalled"
_ENDS = f"perdure_instances INDEXED BY {ENDS_INDEX}"

_PREFIXED = "instance_id >= :first_id AND instance_id < CAST(:beyond_ids AS TEXT)"
_CREATED_IN_TIME = "created_at <= :latest"
_ENDED_IN_TIME = (IN_ENDS_INDEX, "updated_at BETWEEN :first_end AND :last_end")
# Hops from each name to the next, so it reads one index entry for each run.
_EVERY_RUN = f"""(
    WITH RECURSIVE runs (run_status, run_name) AS (
        SELECT column1, (SELECT min(name) FROM {_RUNS} WHERE app = :app AND status = column1)
        FROM (VALUES {{statuses}})
        UNION ALL
        SELECT run_status, (
            SELECT min(name) FROM {_RUNS}
            WHERE app = :app AND status = run_status AND name > run_name
        ) FROM runs WHERE run_name IS NOT NULL
    ) SELECT * FROM runs
)"""
_EVERY_PERIOD = f"""(
    WITH RECURSIVE periods (period) AS (
        SELECT :last_period UNION ALL
        SELECT (
            SELECT {PERIOD} FROM {_PERIODS} WHERE app = :app AND {PERIOD} < period
            ORDER BY {PERIOD} DESC LIMIT 1
        ) FROM periods WHERE period > :first_period
    ) SELECT period FROM periods WHERE period >= :first_period
) CROSS JOIN {_PERIODS} ON {PERIOD} = period"""


class Lister(Reader):
    """The listing and counting queries of `SqliteStore`.

    They have their own connection and thread, so a slow listing delays no workflow.
    """

    def find(self, query: Query, after: str | None, limit: int) -> list[Summary]:
        if not rows.wanted_statuses(query):
            return []
        # One lower bound, since SQLite seeks to only one. No id lies between x and x + NUL.
        first = max(query.id_prefix or "", "" if after is None else after + "\0")
        conditions = [*_filters(query), _statuses(query), _CREATED_IN_TIME, _PREFIXED]
        found = self._select(
            f"SELECT {SUMMARY} FROM {_partial_index(query) or _BY_ID} "
            f"WHERE {' AND '.join(conditions)} ORDER BY instance_id LIMIT :limit",
            **_values(query) | {"first_id": first, "limit": limit},
        )
        return [rows.summary(row) for row in found.fetchall()]

    def has_more_ids(self, prefix: str, than: int) -> bool:
        found = self._select(
            f"SELECT 1 FROM {_BY_ID} WHERE app = :app AND {_PREFIXED} LIMIT 1 OFFSET :than",
            **_values(Query(id_prefix=prefix)),
            than=than,
        )
        return bool(found.fetchall())

    def by_id(self, query: Query, after: Position | None, limit: int) -> list[Summary]:
        return self._newest(_BY_ID, _statuses(query), query, after, limit)

    def crowded_period(self, query: Query, than: int) -> int | None:
        found = self._select(
            f"SELECT period FROM {_EVERY_PERIOD} "
            f"WHERE app = :app AND {_PREFIXED} LIMIT 1 OFFSET :than",
            **_values(query),
            than=than,
        ).fetchall()
        return found[0][0] if found else None

    def by_period(self, query: Query, after: Position | None, limit: int) -> list[Summary]:
        return self._newest(_EVERY_PERIOD, _statuses(query), query, after, limit)

    def by_time(self, query: Query, after: Position | None, limit: int) -> list[Summary]:
        return self._newest(*_in_order_of_creation(query), query, after, limit)

    def finished(self, query: Query, after: Position | None, limit: int) -> list[Summary]:
        if query.by_end:  # SQLite seeks to only one of two upper bounds.
            query = replace(query, ended_to=rows.ceiling(query, after)[0])
        condition = f"{_statuses(query)} AND {_CREATED_IN_TIME}"
        return self._newest(self._of_finished(query), condition, query, after, limit)

    def tally(self, query: Query, by: Grouping) -> Tally:
        if not rows.wanted_statuses(query):
            return {}
        if query.id_prefix and not self.has_more_ids(query.id_prefix, FEW_IDS):
            source, condition = _BY_ID, _statuses(query)
        elif query.only_finished:
            source, condition = self._of_finished(query), _statuses(query)
        else:
            source, condition = _in_order_of_creation(query)
        conditions = [*_filters(query), condition, _CREATED_IN_TIME]
        if query.id_prefix:
            conditions.append(_PREFIXED)
        if isinstance(by, Intervals):
            group = f"({_order_column(query)} - {by.start:d}) / {by.length:d}"
        else:
            group = "name" if by else "NULL"
        found = self._select(
            f"SELECT {group}, count(*) FROM {source} WHERE {' AND '.join(conditions)} "
            f"{'GROUP BY 1' if by else ''}",
            **_values(query),
        )
        return rows.tally(found.fetchall(), by)

    def counts(self, only: Status | None) -> Counts:
        if not (statuses := rows.counted_statuses(only)):
            return {}
        found = self._select(
            f"SELECT column1, NULL, (SELECT count(*) FROM {_RUNS} "
            f"WHERE app = :app AND status = column1) FROM (VALUES {_rows_of(statuses)}) "
            f"UNION ALL SELECT status, stall_reason, count(*) FROM {_STALLED} "
            "WHERE app = :app AND stall_reason IS NOT NULL "
            f"AND status IN ({rows.listed(statuses)}) GROUP BY stall_reason, status"
        )
        return rows.counts(found.fetchall())

    def _of_finished(self, query: Query) -> str:
        return _partial_index(query) or (_ENDS if has_ends_index(self._connected()) else _RUNS)

    def _newest(
        self, source: str, condition: str, query: Query, after: Position | None, limit: int
    ) -> list[Summary]:
        """SQLite leaves a run at its first match that is too old for the page."""
        time = _order_column(query)
        newest_first = f"ORDER BY {time} DESC, instance_id DESC"
        conditions = [*_filters(query), condition, f"({time}, instance_id) < (:at, :id)"]
        if query.id_prefix:
            conditions.insert(0, _PREFIXED)
        at, instance_id = rows.ceiling(query, after)
        found = self._select(
            f"SELECT {SUMMARY} FROM perdure_instances WHERE instance IN ("
            f"SELECT instance FROM {source} WHERE {' AND '.join(conditions)} "
            f"{newest_first} LIMIT :limit) {newest_first}",
            **_values(query),
            at=at,
            # A blob follows all text.
            id=instance_id if instance_id == rows.BEYOND_TEXT else instance_id.decode(),
            limit=limit,
        )
        return [rows.summary(row) for row in found.fetchall()]

    def _select(self, statement: str, **values: object) -> sqlite3.Cursor:
        return self._connected().execute(statement, {"app": self._app, **values})


def _partial_index(query: Query) -> str | None:
    if query.parent_id is not None:
        return _CHILDREN
    return None if query.stall_reason is None else _STALLED


def _in_order_of_creation(query: Query) -> tuple[str, str]:
    """What to read, and the condition that selects the query's statuses from it."""
    if source := _partial_index(query) or (None if query.name is None else _RUNS):
        return source, _statuses(query)
    runs = _EVERY_RUN.format(statuses=_rows_of(rows.wanted_statuses(query)))
    return f"{runs} CROSS JOIN {_RUNS}", "status = run_status AND name = run_name"


def _order_column(query: Query) -> str:
    return "updated_at" if query.by_end else "created_at"


def _filters(query: Query) -> list[str]:
    equal = (f"{column} = :{column}" for column in rows.exact_filters(query))
    ended = _ENDED_IN_TIME if query.only_finished else ()
    return ["app = :app", *equal, "created_at >= :earliest", *ended]


def _statuses(query: Query) -> str:
    return f"status IN ({rows.listed(rows.wanted_statuses(query))})"


def _rows_of(numbers: list[int]) -> str:
    return ",".join(f"({number:d})" for number in numbers)


def _values(query: Query) -> dict[str, object]:
    earliest, latest = rows.creation_bounds(query)
    first_end, last_end = rows.end_bounds(query)
    first_period, last_period = periods(query)
    return {
        **rows.exact_filters(query),
        "earliest": earliest,
        "latest": latest,
        "first_end": first_end,
        "last_end": last_end,
        "first_period": first_period,
        "last_period": last_period,
        "first_id": query.id_prefix,
        "beyond_ids": rows.id_bounds(query)[1],
    }
