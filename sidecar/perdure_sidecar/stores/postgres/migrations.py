"""Brings the tables that an earlier release created up to date, while sidecars use them.

To change the schema, change `schema`, which a new database gets whole, and add a `Migration` here.
A test compares the two results. Every earlier release has to work on the migrated tables.

No table records what has been applied. Each migration asks the catalog, so the answer is also right
for a schema that was copied without its rows, or rows that were copied into another schema.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random
from typing import Any, NamedTuple

import asyncpg

from perdure.randomness import Backoff
from perdure_sidecar.core.records import TERMINAL
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.pool import Pool
from perdure_sidecar.stores.postgres import schema
from perdure_sidecar.stores.postgres.driver import PostgresDriver, holds
from perdure_sidecar.stores.postgres.settings import Settings
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnusable

log = logging.getLogger(__name__)

SOONEST_RETRY = 0.5
LATEST_RETRY = 600.0
MIGRATION_TIMEOUT_SECONDS = 24 * 3600.0
NAMED_DUPLICATES = 10
LOCK_WAIT_MS = 200
"""Writes queue behind a migration that waits for the table's lock, so it soon gives up."""
ROWS_PER_BATCH = 500
AS_THE_OWNER = (
    "Run one sidecar once as the user that owns Perdure's tables, or make this user a member of "
    "that role. The other sidecars need no restart."
)


async def _nothing(connection: Any, settings: Settings) -> None:
    return None


class Migration(NamedTuple):
    """One change to the schema. Its SQL is a template for `schema.filled_in`."""

    purpose: str
    """Completes "migrated the tables to ..." in the log."""
    applied: str
    """A condition that holds once this change, or a later one in its place, has been made."""
    statements: tuple[str, ...]
    """Each is a transaction of its own. They must be safe to repeat, and for several sidecars to
    run at once, and must neither hold up writes for long nor leave anything in the session."""
    quick: bool
    """Whether a start waits for it."""
    under_way: str = "false"
    """A condition that holds while another sidecar is making the change."""
    obstacle: Callable[[Any, Settings], Awaitable[str | None]] = _nothing
    """Says what in the stored rows prevents the change, and the remedy."""


async def _shared_numbers(connection: Any, settings: Settings) -> str | None:
    select = (
        "SELECT count(*) OVER (), namespace, app_id, instance_id "
        "FROM {instances} JOIN {apps} USING (app) WHERE instance IN "
        "(SELECT instance FROM {instances} GROUP BY instance HAVING count(*) > 1) "
        "ORDER BY instance, created_at LIMIT $1"
    )
    if not (found := await connection.fetch(schema.filled_in(select, settings), NAMED_DUPLICATES)):
        return None
    named = ", ".join(f"{rows.text(row[3])!r} of {row[1]}/{row[2]}" for row in found)
    return (
        f"{found[0][0]} workflows have had their histories mixed up, because an earlier release "
        "gave them the same numbers after the database was copied without its sequences, as "
        f"logical replication does. They include {named}. All other workflows are sound, and no "
        "new one is affected. Look up the older ones on the previous server or in a backup, and "
        'then purge them all with force. See "Moving to another server" in the guide to state '
        "stores."
    )


_REVISION = """(SELECT substring(prosrc FROM '-- revision ([0-9]+)')::integer
    FROM pg_proc WHERE oid = '{commit}'::regproc)"""
# Two replacements at once would fail with "tuple concurrently updated".
_LOCK_PROCEDURE = "SELECT pg_advisory_xact_lock('{commit}'::regproc::oid::bigint);"
_BUILDING = """EXISTS (SELECT FROM pg_stat_progress_create_index
    WHERE datname = current_database() AND relid = '{instances}'::regclass)"""

SKIP_USED_NUMBERS = Migration(
    "replace the procedure that, after a move by logical replication, overwrites old workflows",
    applied=f"{_REVISION} >= 2",
    # A sidecar that has waited for the lock must not undo what a quicker one has done since.
    statements=(
        f"{_LOCK_PROCEDURE} DO $once$ BEGIN IF ({_REVISION} >= 2) IS NOT TRUE THEN "
        f"{schema.commit_procedure(sets_end=False)} END IF; END $once$",
    ),
    quick=True,
)
UNIQUE_NUMBERS = Migration(
    "build the index that keeps the numbers of instances unique",
    applied="(SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('{numbers}'))",
    statements=(
        # An interrupted build leaves an invalid index behind.
        "DROP INDEX CONCURRENTLY IF EXISTS {numbers}",
        "CREATE UNIQUE INDEX CONCURRENTLY {numbers_index} ON {instances} (instance)",
    ),
    quick=False,
    under_way=_BUILDING,
    obstacle=_shared_numbers,
)
RECORD_ENDS = Migration(
    "record when workflows end",
    applied=f"{_REVISION} >= 3",
    statements=(
        f"{_LOCK_PROCEDURE} SET LOCAL lock_timeout = {LOCK_WAIT_MS};"
        "ALTER TABLE {instances} ADD COLUMN IF NOT EXISTS ended_at bigint;"
        + schema.commit_procedure(sets_end=True),
    ),
    quick=False,
    under_way=_BUILDING,
)
INDEX_ENDS = Migration(
    "build the index of when workflows ended",
    applied="(SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('{ends}'))",
    statements=(
        "DROP INDEX CONCURRENTLY IF EXISTS {ends}",
        f"CREATE INDEX CONCURRENTLY {schema.ENDS_INDEX}",
    ),
    quick=False,
    under_way=_BUILDING,
)
_EVERY_GROUP = f"{{apps}} a, unnest(ARRAY[{rows.listed(TERMINAL)}]::smallint[]) s (wanted)"
_LACKING_AN_END = "{finished} AND status = g.wanted AND app = g.app AND ended_at IS NULL"
FILL_IN_ENDS = Migration(
    "record when the workflows that had already finished ended",
    # The order makes the planner use the index, whatever it believes about the nulls.
    applied=f"""CASE WHEN {INDEX_ENDS.applied} THEN NOT EXISTS (
        SELECT FROM (SELECT app, wanted FROM {_EVERY_GROUP}) g, LATERAL (
            SELECT FROM {{instances}} WHERE {_LACKING_AN_END} ORDER BY ended_at, instance_id LIMIT 1
        ) lacking) END""",
    # It waits for no row, so it cannot deadlock with a write, and that write sets the end itself.
    statements=(
        f"""DO $$
        DECLARE
            g record;
            reached bytea;
        BEGIN
            FOR g IN SELECT app, wanted FROM {_EVERY_GROUP} LOOP
                reached := '';
                WHILE reached IS NOT NULL LOOP
                    SET LOCAL synchronous_commit = off;
                    SET LOCAL enable_seqscan = off;
                    SET LOCAL enable_sort = off;
                    SET LOCAL jit = off;
                    WITH batch AS (
                        SELECT ARRAY(
                            SELECT instance_id FROM {{instances}}
                            WHERE {_LACKING_AN_END} AND instance_id >= reached
                            ORDER BY ended_at, instance_id LIMIT {ROWS_PER_BATCH}
                            FOR UPDATE SKIP LOCKED
                        ) AS ids
                    ), filled AS (
                        UPDATE {{instances}} SET ended_at = updated_at
                        WHERE app = g.app AND instance_id = ANY ((SELECT ids FROM batch)::bytea[])
                    ) SELECT ids[cardinality(ids)] INTO reached FROM batch;
                    COMMIT;
                END LOOP;
            END LOOP;
        END $$""",
    ),
    quick=False,
)
FOR_ENDS = (RECORD_ENDS, INDEX_ENDS, FILL_IN_ENDS)
MIGRATIONS = (SKIP_USED_NUMBERS, UNIQUE_NUMBERS, *FOR_ENDS)

# Reading the sequence takes a privilege that an insert does not.
_CHECK_NEXT_NUMBER = f"""
DO $$
DECLARE
    highest bigint := (SELECT max(instance) FROM {{entries}});
    own_id bytea := int4send(pg_backend_pid());
    drawn bigint;
BEGIN
    IF {SKIP_USED_NUMBERS.applied} THEN
        RETURN;
    END IF;
    SET LOCAL synchronous_commit = off;
    INSERT INTO {{instances}}
        VALUES (DEFAULT, 0, 0, own_id, '', 0, '', -1, NULL, NULL, 0, 0, false, NULL, '')
        RETURNING instance INTO drawn;
    DELETE FROM {{instances}} WHERE app = 0 AND instance_id = own_id;
    IF drawn <= highest THEN
        RAISE 'the sequence is behind';
    END IF;
END $$
"""


class Migrator:
    """Applies, in order, the migrations that a database lacks. `PostgresStore` runs one.

    The store works without them, so one that cannot be applied is reported and tried again later.
    """

    def __init__(self, settings: Settings, driver: PostgresDriver) -> None:
        self._settings = settings
        self._driver = driver
        self.pending = list(MIGRATIONS)
        self._reported = ""

    def has_ends(self) -> bool:
        """Whether every finished row has its `ended_at`, and that is indexed."""
        return not any(migration in self.pending for migration in FOR_ENDS)

    async def begin(self, connection: Any) -> None:
        """Finds what is pending, and applies the quick migrations that come first."""
        self.pending = [m for m in self.pending if not await self._holds(connection, m.applied)]
        while self.pending and self.pending[0].quick and await self._advance(connection):
            pass

    async def finish(self) -> None:
        """Applies the rest on a connection of its own, however long that takes."""
        pool: Pool[Any] = Pool(self._driver, 1, MIGRATION_TIMEOUT_SECONDS)
        backoff = Backoff(Random(), SOONEST_RETRY, LATEST_RETRY)
        try:
            while self.pending:
                try:
                    if await pool.run(self._advance):
                        continue
                except (StoreUnavailable, StoreUnusable) as error:
                    self._report(logging.WARNING, f"{error} The sidecar will try again.")
                await asyncio.sleep(backoff.next())
        finally:
            await pool.close()

    async def would_overwrite(self, connection: Any) -> bool:
        """Whether a new instance may get an old one's number. Ask while a migration is pending."""
        try:
            await connection.execute(schema.filled_in(_CHECK_NEXT_NUMBER, self._settings))
        except asyncpg.RaiseError:
            return True
        return False

    async def _advance(self, connection: Any) -> bool:
        """Returns whether the first pending migration is now applied."""
        migration, check = self.pending[0], partial(self._holds, connection)
        if await check(migration.under_way):
            return False
        if not await check(migration.applied):
            if obstacle := await migration.obstacle(connection, self._settings):
                self._report(logging.ERROR, obstacle)
                return False
            try:
                for statement in migration.statements:
                    # Looking for an obstacle takes long enough for another sidecar to begin.
                    if await check(f"{migration.under_way} OR {migration.applied}"):
                        return False
                    await connection.execute(schema.filled_in(statement, self._settings))
            except asyncpg.InsufficientPrivilegeError:
                self._report(logging.WARNING, f"This user may not alter them. {AS_THE_OWNER}")
                return False
            except (
                asyncpg.DuplicateTableError,
                asyncpg.DeadlockDetectedError,
                asyncpg.UniqueViolationError,
            ):
                return False  # Another sidecar began at the same moment, or an obstacle is new.
            except asyncpg.LockNotAvailableError:
                log.info("a long transaction or a vacuum delays a migration of the tables")
                return False
            if not await check(migration.applied):
                return False
            log.info("migrated the tables in %s, to %s", self._driver.where, migration.purpose)
        del self.pending[0]
        return True

    async def _holds(self, connection: Any, condition: str) -> bool:
        try:
            return await holds(connection, schema.filled_in(condition, self._settings))
        except asyncpg.UndefinedColumnError:  # An earlier migration has yet to add it.
            return False

    def _report(self, level: int, cause: str) -> None:
        where, purpose = self._driver.where, self.pending[0].purpose
        message = f"cannot migrate Perdure's tables in {where}, to {purpose}. {cause}"
        if message != self._reported:
            self._reported = message
            log.log(level, "%s", message)
