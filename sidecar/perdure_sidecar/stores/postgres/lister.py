"""The queries that list and count, each shaped so that one index is plainly the best for it."""

from collections.abc import Callable, Sequence
from typing import Any

from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.listing import FINISHED, PERIOD, periods
from perdure_sidecar.stores.pool import Pool
from perdure_sidecar.stores.postgres.schema import LISTED, SUMMARY, decoded
from perdure_sidecar.stores.protocol import Counts, Grouping, Intervals, Position, Query, Tally

_NEWEST_FIRST = "ORDER BY created_at DESC, instance_id DESC"


class _Values(list[object]):
    """A statement's parameters. The first is the app."""

    def bind(self, value: object) -> str:
        self.append(value.encode() if isinstance(value, str) else value)
        return f"${len(self)}"

    def filters(self, query: Query, end: str = "updated_at") -> str:
        """All but the statuses and the upper bound on creation. `end` is the column of ends."""
        conditions = ["app = $1"]
        if query.created_from is not None:
            conditions.append(f"created_at >= {self.bind(query.created_from)}")
        for column, value in rows.exact_filters(query).items():
            conditions.append(f"{column} = {self.bind(value)}")
        if query.id_prefix:
            conditions.append(self.prefixed(query))
        if query.only_finished:
            first, last = map(self.bind, rows.end_bounds(query))
            conditions.append(f"{FINISHED} AND {end} BETWEEN {first} AND {last}")
        return " AND ".join(conditions)

    def created_in_time(self, query: Query) -> str:
        """Without a bound it names no column, so that an index alone can answer a count."""
        latest = query.created_to
        return "true" if latest is None else f"created_at <= {self.bind(latest)}"

    def prefixed(self, query: Query) -> str:
        # Subqueries hide the bounds. Statistics take a prefix newer than they are for a rare one.
        first, beyond = (f"(SELECT {self.bind(bound)}::bytea)" for bound in rows.id_bounds(query))
        return f"instance_id >= {first} AND instance_id < {beyond}"

    def statuses(self, query: Query) -> str:
        return f"{self.bind(rows.wanted_statuses(query))}::smallint[]"

    def below(self, query: Query, after: Position | None, time: str = "created_at") -> str:
        at, instance_id = map(self.bind, rows.ceiling(query, after))
        return f"({time}, instance_id) < ({at}, {instance_id})"


class Lister:
    """The listing and counting queries of `PostgresStore`, including its `listing.Indexes`.

    They run at low priority in the pool, so a slow listing leaves connections for workflows.
    """

    def __init__(self, pool: Pool[Any], table: str, app: int, has_ends: Callable[[], bool]) -> None:
        self._has_ends = has_ends
        self._pool = pool
        self._table = table
        self._app = app

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        values = _Values([self._app])
        first = "" if after is None else after + "\0"
        return await self._page(
            f"SELECT {SUMMARY} FROM {self._table} WHERE {values.filters(query)} "
            f"AND instance_id >= {values.bind(first)} AND status = ANY ({values.statuses(query)}) "
            f"AND {values.created_in_time(query)} "
            f"ORDER BY instance_id LIMIT {values.bind(limit)}",
            values,
        )

    async def has_more_ids(self, prefix: str, than: int) -> bool:
        values = _Values([self._app])
        prefixed = values.prefixed(Query(id_prefix=prefix))
        select = (
            f"SELECT 1 FROM {self._table} WHERE app = $1 AND {prefixed} "
            f"ORDER BY instance_id LIMIT 1 OFFSET {than:d}"
        )
        return bool(await self._fetch(select, values))

    async def by_id(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        values = _Values([self._app])
        # The OFFSET keeps the other conditions, and so the other indexes, out of the subquery.
        source = (
            f"(SELECT app, {SUMMARY} FROM {self._table} "
            f"WHERE app = $1 AND {values.prefixed(query)} OFFSET 0) prefixed"
        )
        return await self._newest(source, values, query, after, limit)

    async def crowded_period(self, query: Query, than: int) -> int | None:
        values = _Values([self._app])
        source = self._in_periods(query, values)
        found = await self._fetch(f"SELECT period FROM {source} LIMIT 1 OFFSET {than:d}", values)
        return found[0][0] if found else None

    async def by_period(
        self, query: Query, after: Position | None, limit: int
    ) -> Sequence[Summary]:
        values = _Values([self._app])
        return await self._newest(self._in_periods(query, values), values, query, after, limit)

    async def by_time(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        table, values = self._table, _Values([self._app])
        if query.parent_id is not None or query.stall_reason is not None:
            return await self._newest(table, values, query, after, limit)
        runs, in_run = self._runs(query, values)
        first_few = f"{_NEWEST_FIRST} LIMIT {values.bind(limit)}"
        return await self._page(
            f"SELECT {SUMMARY} FROM {table} WHERE app = $1 AND instance_id = ANY (ARRAY("
            f"SELECT instance_id FROM {runs}, LATERAL (SELECT created_at, instance_id FROM {table} "
            f"WHERE {values.filters(query)} AND {LISTED} AND {in_run} "
            f"AND {values.below(query, after)} {first_few}) heads {first_few})) {_NEWEST_FIRST}",
            values,
        )

    async def finished(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        table, values, end = self._table, _Values([self._app]), self._end_column()
        time = end if query.by_end else "created_at"
        first_few = f"ORDER BY {time} DESC, instance_id DESC LIMIT {values.bind(limit)}"
        return await self._page(
            f"SELECT {SUMMARY} FROM unnest({values.statuses(query)}) wanted, LATERAL ("
            f"SELECT * FROM {table} WHERE {values.filters(query, end)} AND status = wanted "
            f"AND {values.created_in_time(query)} AND {values.below(query, after, time)} "
            f"{first_few}) heads {first_few}",
            values,
        )

    async def tally(self, query: Query, by: Grouping) -> Tally:
        if not (statuses := rows.wanted_statuses(query)):
            return {}
        table, values, end = self._table, _Values([self._app]), self._end_column()
        if isinstance(by, Intervals):
            time = end if query.by_end else "created_at"
            group = f"({time} - {values.bind(by.start)}) / {values.bind(by.length)}"
        else:
            group = "name" if by else "NULL::integer"
        conditions = f"{values.filters(query, end)} AND {values.created_in_time(query)}"
        counting = f"SELECT {group} AS label, count(*) FROM {table} WHERE {conditions} AND {LISTED}"
        grouped = "GROUP BY 1" if by else ""
        if query.only_finished or (query.created_from, query.created_to) == (None, None):
            statement = f"{counting} AND status IN ({rows.listed(statuses)}) {grouped}"
        else:
            runs, in_run = self._runs(query, values)
            statement = (
                f"SELECT label, sum(count)::bigint FROM {runs}, "
                f"LATERAL ({counting} AND {in_run} {grouped}) counted GROUP BY 1"
            )
        found = await self._fetch(statement, values)
        return rows.tally(((rows.text(g) if by == "name" else g, n) for g, n in found), by)

    async def counts(self, only: Status | None) -> Counts:
        if not (statuses := rows.counted_statuses(only)):
            return {}
        # A statement for each status lets a rare one be planned as rare.
        totals = (
            f"SELECT {status:d}, NULL, count(*) FROM {self._table} "
            f"WHERE app = $1 AND status = {status:d}"
            for status in statuses
        )
        stalled = (
            f"SELECT status, stall_reason, count(*) FROM {self._table} "
            "WHERE app = $1 AND stall_reason IS NOT NULL "
            f"AND status IN ({rows.listed(statuses)}) GROUP BY status, stall_reason"
        )
        return rows.counts(await self._fetch(" UNION ALL ".join((stalled, *totals)), [self._app]))

    def _end_column(self) -> str:
        """Both give the same answers, and only `ended_at` is indexed."""
        return "ended_at" if self._has_ends() else "updated_at"

    def _runs(self, query: Query, values: _Values) -> tuple[str, str]:
        """The runs that hold the query's matches, and the condition that a row is in one."""
        statuses = f"unnest({values.statuses(query)}) run_status"
        if query.name is not None:
            return statuses, "status = run_status"
        # Hops from each name to the next, so it reads one index entry for each run.
        name = f"SELECT name FROM {self._table} WHERE app = $1 AND {LISTED} AND status = run_status"
        runs = (
            "(WITH RECURSIVE runs (run_status, run_name) AS ("
            f"SELECT run_status, ({name} ORDER BY name LIMIT 1) FROM {statuses} UNION ALL "
            f"SELECT run_status, ({name} AND name > run_name ORDER BY name LIMIT 1) "
            "FROM runs WHERE run_name IS NOT NULL) TABLE runs) runs"
        )
        return runs, "status = run_status AND name = run_name"

    def _in_periods(self, query: Query, values: _Values) -> str:
        table = self._table
        first, last = (f"{values.bind(period)}::bigint" for period in periods(query))
        return (
            f"(WITH RECURSIVE periods (period) AS (SELECT {last} UNION ALL "
            f"SELECT (SELECT {PERIOD} FROM {table} WHERE app = $1 AND {PERIOD} < period "
            f"ORDER BY {PERIOD} DESC LIMIT 1) FROM periods WHERE period > {first}) "
            f"SELECT period FROM periods WHERE period >= {first}) periods, "
            f"LATERAL (SELECT app, {SUMMARY} FROM {table} WHERE app = $1 AND {PERIOD} = period "
            f"AND {values.prefixed(query)} ORDER BY instance_id OFFSET 0) prefixed"
        )

    async def _newest(
        self, source: str, values: _Values, query: Query, after: Position | None, limit: int
    ) -> list[Summary]:
        return await self._page(
            f"SELECT {SUMMARY} FROM {source} WHERE {values.filters(query)} "
            f"AND status = ANY ({values.statuses(query)}) AND {values.below(query, after)} "
            f"{_NEWEST_FIRST} LIMIT {values.bind(limit)}",
            values,
        )

    async def _page(self, statement: str, values: Sequence[object]) -> list[Summary]:
        return [rows.summary(decoded(row)) for row in await self._fetch(statement, values)]

    async def _fetch(self, statement: str, values: Sequence[object]) -> Any:
        return await self._pool.run(lambda link: link.fetch(statement, *values), low_priority=True)
