"""The tables, and the procedures that write to them.

Each procedure commits before it returns. A client that freezes or is cut off at any byte of its
request therefore holds no lock: either the call has not begun, or it ends without the client.
Ids and names are `bytea`, since `text` can hold no NUL and sorts by locale.
"""

import uuid
from collections.abc import Sequence
from typing import Any

import asyncpg

from perdure_sidecar.core.records import Summary
from perdure_sidecar.stores.listing import FINISHED, PERIOD
from perdure_sidecar.stores.postgres.settings import Settings
from perdure_sidecar.stores.protocol import StoreUnusable
from perdure_sidecar.stores.rows import check_format, text

FORMAT = 1
"""It rises only if an older release cannot use the tables. Other changes are `migrations`."""
OLDEST_SERVER = 12
SUMMARY = ", ".join(Summary._fields)
LISTED = "status >= 0"
"""Only a statement that says this can use the index of runs. While the table is small, that index
would look as good as the primary key for finding an id, and the plan would be kept. The
index of periods has a condition that always holds, for the same reason."""

ENDS_INDEX = "{ends_index} ON {instances} (app, status, ended_at, instance_id) WHERE {finished}"
"""The column `ended_at` repeats the `updated_at` of a finished instance, and is null in any other.
An index on `updated_at` itself would make every write add an entry to each of the row's indexes."""

_TABLES = """
CREATE TABLE {format} (version integer PRIMARY KEY);
INSERT INTO {format} VALUES ({version});
CREATE TABLE {apps} (
    app integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    namespace text NOT NULL,
    app_id text NOT NULL,
    identity text NOT NULL,
    UNIQUE (namespace, app_id)
);
CREATE TABLE {instances} (
    instance bigint GENERATED ALWAYS AS IDENTITY,
    app integer NOT NULL,
    shard smallint NOT NULL,
    instance_id bytea NOT NULL,
    execution_id bytea NOT NULL,
    version bigint NOT NULL,
    name bytea NOT NULL,
    status smallint NOT NULL,
    parent_id bytea,
    stall_reason bigint,
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    needs_worker boolean NOT NULL,
    due_at bigint,
    header bytea NOT NULL,
    ended_at bigint,
    PRIMARY KEY (app, instance_id)
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02);
CREATE UNIQUE INDEX {numbers_index} ON {instances} (instance);
CREATE INDEX ON {instances} (app, due_at, instance_id) WHERE due_at IS NOT NULL;
CREATE INDEX ON {instances} (app, created_at, instance_id) WHERE needs_worker;
CREATE INDEX ON {instances} (app, status, name, created_at, instance_id) WHERE {listed};
CREATE INDEX ON {instances} (app, {period}, instance_id) WHERE {period} IS NOT NULL;
CREATE INDEX ON {instances} (app, parent_id, created_at, instance_id) WHERE parent_id IS NOT NULL;
CREATE INDEX ON {instances} (app, stall_reason, created_at, instance_id)
    WHERE stall_reason IS NOT NULL;
CREATE TABLE {entries} (
    instance bigint NOT NULL,
    section smallint NOT NULL,
    number bigint NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (instance, section, number)
);
CREATE TABLE {claims} (
    app integer NOT NULL,
    instance_id bytea NOT NULL,
    execution_id bytea NOT NULL,
    task_id bigint NOT NULL,
    host bytea NOT NULL,
    heartbeat bigint NOT NULL,
    completed boolean NOT NULL,
    PRIMARY KEY (app, instance_id, execution_id, task_id, host)
);
"""

_PREAMBLE = """
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    PERFORM set_config('lock_timeout', patience::text, true);
    -- Plans are kept, and one made while the tables were small would go on scanning them.
    SET LOCAL enable_seqscan = off;
    SET LOCAL plan_cache_mode = force_generic_plan;
"""

# No two calls can deadlock. Each locks its instances in order of id, an instance's row guards its
# entries, and the app's row, which guards all of its claims, is always the last lock taken.
# Older releases call these procedures too, so their parameters must stay as they are.
_COMMIT_PROCEDURE = """
CREATE OR REPLACE PROCEDURE {commit}(
    our_app integer, patience integer,
    ids bytea[], expected_executions bytea[], expected_versions bigint[], cleared integer[],
    shards smallint[], executions bytea[], versions bigint[], names bytea[], statuses smallint[],
    parents bytea[], stall_reasons bigint[], created bigint[], updated bigint[],
    need_workers boolean[], dues bigint[], headers bytea[],
    remove_writes integer[], remove_sections smallint[], remove_numbers bigint[],
    put_writes integer[], put_sections smallint[], put_numbers bigint[], put_data bytea[],
    INOUT applied boolean[]
) LANGUAGE plpgsql AS $$
-- revision <revision>
DECLARE
    w record;
    touched bigint;
    spares integer := 0;
    written bigint[] := array_fill(NULL::bigint, ARRAY[cardinality(ids)]);
    deleted bytea[] := ARRAY[]::bytea[];
BEGIN
    {preamble}
    applied := array_fill(false, ARRAY[cardinality(ids)]);
    <<writes>>
    FOR w IN SELECT * FROM unnest(
        ids, expected_executions, expected_versions, cleared, shards, executions, versions, names,
        statuses, parents, stall_reasons, created, updated, need_workers, dues, headers
    ) WITH ORDINALITY AS t(
        id, expected_execution, expected_version, clear, shard, execution_id, version, name,
        status, parent_id, stall_reason, created_at, updated_at, needs_worker, due_at, header, place
    ) ORDER BY t.id LOOP
        IF w.version IS NULL THEN
            IF w.expected_version IS NULL THEN
                PERFORM FROM {instances} WHERE app = our_app AND instance_id = w.id;
                CONTINUE WHEN FOUND;
            ELSE
                DELETE FROM {instances} WHERE app = our_app AND instance_id = w.id
                    AND execution_id = w.expected_execution AND version = w.expected_version
                    RETURNING instance INTO touched;
                CONTINUE WHEN NOT FOUND;
                DELETE FROM {entries} WHERE instance = touched;
            END IF;
            PERFORM FROM {claims} WHERE app = our_app AND instance_id = w.id;
            IF FOUND THEN
                deleted := array_append(deleted, w.id);
            END IF;
            touched := NULL;
        ELSIF w.expected_version IS NULL THEN
            INSERT INTO {instances} VALUES (DEFAULT, {new_row}<insert_end>)
                ON CONFLICT DO NOTHING RETURNING instance INTO touched;
            -- Logical replication copies rows but not sequences, so that number may be in use.
            -- A spare one comes from the transaction's ID, which takes no lock and no privilege,
            -- and is negative, so that the sequence never reaches it.
            WHILE touched IS NULL OR EXISTS (SELECT FROM {entries} WHERE instance = touched) LOOP
                DELETE FROM {instances}
                    WHERE app = our_app AND instance_id = w.id AND instance = touched;
                PERFORM FROM {instances} WHERE app = our_app AND instance_id = w.id;
                CONTINUE writes WHEN FOUND;
                spares := spares + 1;
                INSERT INTO {instances} OVERRIDING SYSTEM VALUE
                    VALUES (-(txid_current() * 65536 + spares), {new_row}<insert_end>)
                    ON CONFLICT DO NOTHING RETURNING instance INTO touched;
            END LOOP;
        ELSE
            UPDATE {instances} SET execution_id = w.execution_id, version = w.version,
                name = w.name, status = w.status, parent_id = w.parent_id,
                stall_reason = w.stall_reason, created_at = w.created_at, updated_at = w.updated_at,
                needs_worker = w.needs_worker, due_at = w.due_at, header = w.header<set_end>
                WHERE app = our_app AND instance_id = w.id
                AND execution_id = w.expected_execution AND version = w.expected_version
                RETURNING instance INTO touched;
            CONTINUE WHEN NOT FOUND;
            IF w.clear <> 0 THEN
                DELETE FROM {entries} WHERE instance = touched AND (w.clear >> section) & 1 = 1;
            END IF;
        END IF;
        written[w.place] := touched;
        applied[w.place] := true;
    END LOOP;

    FOR w IN SELECT written[t.place] AS instance, t.section, t.number
        FROM unnest(remove_writes, remove_sections, remove_numbers) AS t(place, section, number)
    LOOP
        DELETE FROM {entries}
            WHERE instance = w.instance AND section = w.section AND number = w.number;
    END LOOP;
    INSERT INTO {entries} SELECT written[t.place], t.section, t.number, t.data
        FROM unnest(put_writes, put_sections, put_numbers, put_data)
            AS t(place, section, number, data)
        WHERE written[t.place] IS NOT NULL
        ON CONFLICT (instance, section, number) DO UPDATE SET data = excluded.data;

    IF cardinality(deleted) > 0 THEN
        PERFORM FROM {apps} WHERE app = our_app FOR UPDATE;
        DELETE FROM {claims} WHERE app = our_app AND instance_id = ANY (deleted);
    END IF;
    COMMIT;
END $$;
"""
_END = f"CASE WHEN w.{FINISHED} THEN w.updated_at END"
_NEW_ROW = (
    "our_app, w.shard, w.id, w.execution_id, w.version, w.name, w.status, w.parent_id, "
    "w.stall_reason, w.created_at, w.updated_at, w.needs_worker, w.due_at, w.header"
)

_CLAIMS_PROCEDURE = """
CREATE PROCEDURE {write_claims}(
    our_app integer, patience integer,
    ids bytea[], executions bytea[], tasks bigint[], hosts bytea[],
    heartbeats bigint[], completions boolean[]
) LANGUAGE plpgsql AS $$
DECLARE
    c record;
BEGIN
    {preamble}
    PERFORM FROM {apps} WHERE app = our_app FOR UPDATE;
    FOR c IN SELECT * FROM unnest(ids, executions, tasks, hosts, heartbeats, completions)
        AS t(id, execution_id, task_id, host, heartbeat, completed)
    LOOP
        IF c.heartbeat IS NULL THEN
            DELETE FROM {claims} WHERE (app, instance_id, execution_id, task_id, host)
                = (our_app, c.id, c.execution_id, c.task_id, c.host);
        ELSE
            INSERT INTO {claims}
                VALUES (our_app, c.id, c.execution_id, c.task_id, c.host, c.heartbeat, c.completed)
                ON CONFLICT (app, instance_id, execution_id, task_id, host)
                DO UPDATE SET heartbeat = c.heartbeat, completed = c.completed;
        END IF;
    END LOOP;
    COMMIT;
END $$;
"""


def commit_procedure(*, sets_end: bool) -> str:
    """A template for `filled_in`. Revision 2 is for tables that lack the column `ended_at`."""
    return (
        _COMMIT_PROCEDURE.replace("<revision>", "3" if sets_end else "2")
        .replace("<insert_end>", f", {_END}" if sets_end else "")
        .replace("<set_end>", f", ended_at = {_END}" if sets_end else "")
    )


def names(settings: Settings) -> dict[str, str]:
    """Our objects' quoted names. `settings` has made sure that no part holds a quote."""
    schema = f'"{settings.schema}".' if settings.schema else ""
    tables = ("format", "apps", "instances", "entries", "claims")
    objects = (*tables, "commit", "write_claims", "numbers", "ends")
    return {name: f'{schema}"{settings.prefix}perdure_{name}"' for name in objects}


def filled_in(template: str, settings: Settings) -> str:
    return template.format(
        **names(settings),
        numbers_index=f'"{settings.prefix}perdure_numbers"',  # CREATE INDEX takes no schema.
        ends_index=f'"{settings.prefix}perdure_ends"',
        finished=FINISHED,
        version=FORMAT,
        preamble=_PREAMBLE,
        new_row=_NEW_ROW,
        listed=LISTED,
        period=PERIOD,
    )


def decoded(row: Sequence[Any]) -> tuple[Any, ...]:
    """The values of `SUMMARY`, with the ids and the name as text."""
    instance_id, execution_id, version, name, status, parent_id, *rest = row
    ids = text(instance_id), text(execution_id)
    return *ids, version, text(name), status, text(parent_id), *rest


async def register(
    connection: Any, settings: Settings, where: str, namespace: str, app_id: str
) -> tuple[int, str]:
    """Creates whatever is missing, and returns the app's number and identity."""
    if connection.get_server_version().major < OLDEST_SERVER:
        raise StoreUnusable(f"{where} is too old. Upgrade it to version {OLDEST_SERVER} or later.")
    named = names(settings)
    exists = "SELECT to_regclass($1) IS NOT NULL"
    if not await connection.fetchval(exists, named["format"]):
        schema = f'"{settings.schema}"'
        if settings.schema and await connection.fetchval(
            "SELECT to_regnamespace($1) IS NULL", schema
        ):
            await _create(connection, f"CREATE SCHEMA {schema}")
        procedures = commit_procedure(sets_end=True) + _CLAIMS_PROCEDURE
        definitions = f"{_TABLES} CREATE INDEX {ENDS_INDEX}; {procedures}"
        await _create(connection, filled_in(definitions, settings))
    version = await connection.fetchval(f"SELECT max(version) FROM {named['format']}")
    check_format(version, FORMAT, where)

    select = f"SELECT app, identity FROM {named['apps']} WHERE namespace = $1 AND app_id = $2"
    while not (row := await connection.fetchrow(select, namespace, app_id)):
        await _create(
            connection,
            f"INSERT INTO {named['apps']} VALUES (DEFAULT, $1, $2, $3)",
            *(namespace, app_id, str(uuid.uuid4())),
        )
    return row[0], row[1]


async def _create(connection: Any, statements: str, *values: str) -> None:
    """One transaction. A replica that loses the race waits for the winner's, and then goes on."""
    try:
        await connection.execute(statements, *values)
    except (
        asyncpg.UniqueViolationError,
        asyncpg.DuplicateTableError,
        asyncpg.DuplicateObjectError,
        asyncpg.DuplicateSchemaError,
    ):
        return
