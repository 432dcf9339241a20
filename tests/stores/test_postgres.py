import asyncio
import ssl
from contextlib import suppress
from urllib.parse import quote, urlencode

import asyncpg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.postgres.settings import read
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnusable
from tests.support.proxy import Proxy
from tests.support.server_certificates import Certificates
from tests.support.servers import HOST, Postgres, free_port
from tests.support.store_records import create, following

KIND = "state.postgresql"


def parse(text="host=db", version="v1", **metadata):
    lowered = {key.lower(): value for key, value in metadata.items()}
    return read(Metadata(KIND, {"connectionstring": text, **lowered}), version)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("host=db port=6432", [("db", 6432)]),
        ("host = a,b\r\n\tport = 1\n", [("a", 1), ("b", 1)]),
        ("host=db hostaddr=127.0.0.1", [("127.0.0.1", 5432)]),
        ("postgres://a:1,[::1]:2,c/x", [("a", 1), ("::1", 2), ("c", 5432)]),
        ("postgresql:///x?host=/run/postgresql", [("/run/postgresql", 5432)]),
        ("postgres://me:p@ss#@db?user=me@tenant", [("db", 5432)]),
    ],
)
def test_hosts(text, hosts):
    assert list(parse(text).hosts) == hosts


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("'\"\\ =@:/?#&%+2a\né\U0001f511", min_size=1))
def test_any_password_survives_every_way_of_writing_it(password):
    escaped = password.replace("\\", "\\\\").replace("'", "\\'")
    for parsed in (
        parse(f"host=db password='{escaped}' database=x"),
        parse(f"postgres://me:{quote(password, safe='')}@db/x"),
        parse(f"postgres://db/x?{urlencode({'password': password})}"),
        parse("host=db dbname=x password=old", password=password),
    ):
        assert (parsed.options["password"], parsed.options["database"]) == (password, "x")


@pytest.mark.parametrize(
    ("text", "metadata", "named"),
    [
        ("", {}, "no connectionString"),
        ("password='secret", {}, "cannot be read"),
        ("password=my secret", {}, "cannot be read"),
        ("postgres://me:1/secret@db/x", {}, "cannot be read"),
        ("postgres://me:1?secret@db/x", {}, "cannot be read"),
        ("mysql://me:secret@db/x", {}, "cannot be read"),
        ("postgres://me:secret", {}, "port"),
        ("host=a,b,c port=1,2", {}, "port"),
        ("host=db port=70000", {}, "port"),
        ("host=db sslmode=on", {}, "sslmode"),
        ("host=db hostaddr=127.0.0.1 sslmode=verify-full", {}, "hostaddr"),
        ("host=db channel_binding=require", {}, "channel_binding"),
        ("host=db pool_max_conns=many", {}, "pool_max_conns"),
        ("host=db", {"useAzureAD": "true"}, "useAzureAD"),
        ("host=db", {"useAWSIAM": "Y"}, "useAWSIAM"),
        ("host=db", {"tableName": 'x"; DROP TABLE state; --'}, "tableName"),
    ],
)
def test_bad_settings_are_refused_without_showing_the_password(text, metadata, named):
    with pytest.raises(StoreUnusable, match=named) as caught:
        parse(text, **metadata)
    assert "secret" not in str(caught.value).replace("a secret, check that the secret", "")


def test_verification_trusts_the_system_when_no_authority_is_named(monkeypatch, tmp_path):
    (bundle := tmp_path / "bundle.pem").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(bundle))
    for text in ("host=db sslmode=verify-full", "host=db sslrootcert=system"):
        options = parse(text).options
        assert (options["sslmode"], options["sslrootcert"]) == ("verify-full", str(bundle))


async def test_the_forms_that_manifests_use_reach_the_same_store(opened, postgres):
    pairs = f"host={HOST} user=postgres password={postgres.password} port={postgres.port}"
    stores = [
        await opened(KIND, connectionString=f"{pairs} connect_timeout=10 database=postgres"),
        await opened(KIND, version="v2", connectionString=f"{pairs} pool_max_conns=1", timeout=30),
        await opened(
            "state.postgresql",
            url=f"{postgres.connection_string}?sslmode=disable&pool_max_conn_lifetime=1h",
            queryExecMode="simple_protocol",
        ),
        await opened(
            KIND, host=HOST, port=postgres.port, user="postgres", password=postgres.password
        ),
    ]
    assert len({store.identity for store in stores}) == 1
    await stores[0].commit(write := create())
    for store in stores[1:]:
        await store.commit(write := following(write))


async def test_dead_silent_and_read_only_hosts_are_skipped(opened, postgres):
    with Proxy(postgres.port) as silent:
        silent.partition()
        hosts = f"{HOST}:{free_port()},{silent.address},{postgres.address}"
        target = postgres.connection_string.replace(postgres.address, hosts)
        await (await opened(KIND, connectionString=f"{target}?connect_timeout=2")).commit(create())
    with pytest.raises(StoreUnavailable, match=r"read-only.*primary"):
        await opened(KIND, url=f"{postgres.connection_string}?default_transaction_read_only=on")


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [
        (Postgres.password, "wrong-secret", "user and password"),
        ("/postgres?", "/absent?", "Create the database"),
        ("?", "?sslmode=require", "does not offer TLS"),
        ("?", "?sslmode=verify-ca&sslrootcert=/absent.pem", "cannot be loaded"),
        ("?", "?no_such_setting=1", "Remove that setting"),
    ],
)
async def test_what_needs_a_person_says_so(opened, postgres, old, new, remedy):
    target = new.join(f"{postgres.connection_string}?".rsplit(old, 1))
    with pytest.raises(StoreUnusable, match=remedy) as caught:
        await opened(KIND, connectionString=target)
    assert "wrong-secret" not in str(caught.value)
    assert Postgres.password not in str(caught.value)


async def test_replicas_create_the_tables_at_once_beside_daprs(opened, postgres):
    database = postgres.new_database()
    postgres.sql("CREATE TABLE state AS SELECT 1; CREATE TABLE dapr_metadata AS SELECT 2", database)
    for names in (
        {"tableName": "state"},
        {"tableName": "Flows.Orders"},
        {"version": "v2", "tablePrefix": '"My Schema".shop_'},
        {"version": "v2", "tablePrefix": "x" * 60},
    ):
        replicas = await asyncio.gather(*(opened(KIND, url=database, **names) for _ in range(4)))
        assert len({replica.identity for replica in replicas}) == 1
        await replicas[0].commit(create())
    tables = "SELECT schemaname, tablename FROM pg_tables WHERE schemaname !~ '^pg_|^information'"
    found = postgres.sql(tables, database).splitlines()
    assert {name for name in found if "perdure_" not in name} == {
        "public|state",
        "public|dapr_metadata",
    }
    assert {
        "public|perdure_instances",
        "flows|orders_perdure_instances",
        "My Schema|shop_perdure_instances",
    } <= set(found)
    assert postgres.sql("SELECT * FROM state, dapr_metadata", database) == "1|2"


async def test_a_newer_format_is_refused(opened, postgres):
    names = {"url": postgres.connection_string, "tableName": "newer.state"}
    await opened(KIND, **names)
    postgres.sql("UPDATE newer.perdure_format SET version = 2")
    with pytest.raises(StoreUnusable, match=r"format 2.*Upgrade Perdure"):
        await opened(KIND, **names)


async def test_a_user_needs_the_right_to_create_only_the_first_time(opened, postgres):
    postgres.sql("CREATE SCHEMA limited; CREATE USER limited PASSWORD 'p'")
    owner = {"url": postgres.connection_string, "tableName": "limited.state"}
    with pytest.raises(StoreUnusable, match="Let this user create tables"):
        await opened(KIND, **owner, user="limited", password="p")
    await opened(KIND, **owner)
    postgres.sql(
        "GRANT USAGE ON SCHEMA limited TO limited; "
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA limited TO limited"
    )
    await (await opened(KIND, **owner, user="limited", password="p")).commit(create())


async def test_a_write_that_the_server_rejects_fails_alone(opened, postgres):
    store = await opened(KIND, url=postgres.connection_string)
    writes = [create("a"), create("bad", created_at=2**70, header=b"private"), create("b")]
    first, bad, last = await asyncio.gather(*map(store.commit, writes), return_exceptions=True)
    assert (first, type(bad), last) == (None, StoreUnavailable, None)
    assert "private" not in str(bad)


async def test_a_stricter_default_isolation_still_gives_plain_conflicts(opened, postgres):
    target = f"{postgres.connection_string}?default_transaction_isolation=serializable"
    replicas = [await opened(KIND, url=target) for _ in range(2)]
    for turn in range(5):
        calls = (r.commit(create(f"{turn}-{n}")) for r in replicas for n in range(100))
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert sorted(type(r).__name__ for r in results) == ["Conflict"] * 100 + ["NoneType"] * 100


async def test_batches_that_overlap_in_opposite_orders_do_not_deadlock(opened, postgres):
    names = {"url": postgres.connection_string, "tableName": "overlap.state"}
    first, second = await opened(KIND, **names), await opened(KIND, **names)
    writes = [create(instance_id) for instance_id in "abc"]
    await asyncio.gather(*map(first.commit, writes))
    # Holding the middle row stops both batches halfway, with whatever they locked before it.
    holder = await asyncpg.connect(postgres.connection_string)
    await holder.execute(
        "BEGIN; SELECT FROM overlap.perdure_instances WHERE instance_id = 'b' FOR UPDATE"
    )
    racing = asyncio.gather(
        *(first.commit(following(write)) for write in writes),
        *(second.commit(following(write)) for write in reversed(writes)),
        return_exceptions=True,
    )
    while await holder.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted") < 2:
        assert not racing.done()
    await holder.close()
    assert sorted(type(r).__name__ for r in await racing) == ["Conflict"] * 3 + ["NoneType"] * 3


async def test_a_client_cut_off_just_before_the_end_of_its_request_holds_no_lock(
    opened, postgres, monkeypatch
):
    """A statement's transaction would stay open until the Sync message, which is held back here."""
    monkeypatch.setattr("perdure_sidecar.stores.group_commit.CLOSE_GRACE", 0.1)
    sync, withheld = b"S\0\0\0\4", asyncio.Event()

    async def relay(source, sink, armed):
        with suppress(OSError):
            while data := await source.read(1 << 16):
                if armed and b"last-write" in data:
                    data = data[: data.rindex(sync)]
                    withheld.set()
                sink.write(data)
        sink.close()

    async def serve(reader, writer):
        upstream = await asyncio.open_connection(HOST, postgres.port)
        await asyncio.gather(relay(reader, upstream[1], True), relay(upstream[0], writer, False))

    async with await asyncio.start_server(serve, HOST, port := free_port()):
        cut_off = await opened(KIND, url=postgres.connection_string, port=port)
        other = await opened(KIND, url=postgres.connection_string)
        await cut_off.commit(first := create())
        second = following(first, header=b"last-write")
        stuck = asyncio.create_task(cut_off.commit(second))
        await withheld.wait()
        while (await other.load("order", ())).summary != second.summary:
            assert not stuck.done()
        await other.commit(following(second))
        await cut_off.close()
        with pytest.raises(StoreUnavailable):
            await stuck


async def test_tls_and_durability_warnings(opened, postgres, tmp_path, caplog):
    await opened(KIND, url=postgres.connection_string)
    assert not caplog.records
    with Postgres(tmp_path, tls=True, fsync="off", synchronous_commit="off") as server:
        target = f"{server.connection_string}?sslmode=verify-full"
        await (await opened(KIND, url=target, sslRootCert=server.tls.ca)).commit(create())
        assert "has fsync off" in caplog.text
        assert "has synchronous_commit off" in caplog.text
        stranger = Certificates.create(tmp_path / "other")
        with pytest.raises(StoreUnusable, match="not trusted"):
            await opened(KIND, url=target, sslRootCert=stranger.ca)
        with pytest.raises(StoreUnusable, match="cannot be loaded"):
            await opened(KIND, url=target, sslRootCert=stranger.client_key)
