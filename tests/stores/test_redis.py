import asyncio
from contextlib import suppress

import pytest
from redis import Redis as Client
from redis.exceptions import ResponseError

from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    StoreFull,
    StoreUnavailable,
    StoreUnusable,
)
from perdure_sidecar.stores.redis import driver, scripts, settings
from tests.support.servers import HOST, Redis, free_port
from tests.support.store_records import create, deleting, following
from tests.support.waiting import TIMEOUT_SECONDS, eventually

KIND = "state.redis"
HISTORY = Section.HISTORY


def client(server, **options):
    return Client(HOST, server.port, decode_responses=True, **options)


async def test_the_file_that_dapr_init_writes_works_beside_daprs_keys(opened, redis):
    with client(redis, db=5) as raw:
        raw.hset("shop||order", mapping={"data": "1", "version": "1"})
        store = await opened(
            KIND,
            app_id="shop",
            redisHost=redis.address,
            redisPassword="",
            actorStateStore="true",
            redisDB=5,
        )
        indexed = {"due_at": 1, "needs_worker": True, "parent_id": "p", "stall_reason": 1}
        await store.commit(write := create(put=[(HISTORY, 0, b"")], **indexed))
        await store.write_claims([Claim(ClaimKey("order", "e1", 0, "h"), 1, False)], [])
        assert set(raw.keys()) - set(raw.keys("perdure:default:shop:*")) == {"shop||order"}
        await store.commit(deleting(write))
        assert sorted(raw.keys()) == ["perdure:default:shop:meta", "shop||order"]
        assert raw.hgetall("shop||order") == {"data": "1", "version": "1"}


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"redisHost": ""}, "redisHost"),
        ({"redisHost": f"redis://me:secret@{HOST}"}, "redisHost"),
        ({"redisHost": f"{HOST}:1,{HOST}:2"}, "several servers"),
        ({"redisType": "cluster"}, "Cluster is not supported"),
        ({"failover": "true"}, "sentinelMasterName"),
        ({"useEntraID": "true"}, "useEntraID"),
        ({"useAzureAD": "true"}, "useAzureAD is not supported"),
        ({"useOIDC": "true"}, "useOIDC"),
        ({"enableTLS": "ture"}, "enableTLS"),
        ({"clientCert": "secret"}, "Set enableTLS"),
        ({"enableTLS": "true", "clientCert": "x", "clientKey": "secret"}, "PEM text"),
        ({"redisDB": "99"}, "redisDB"),
        ({"redisPassword": "secret"}, "redisPassword"),
    ],
)
async def test_bad_settings_are_refused_without_showing_secrets(opened, redis, metadata, named):
    with pytest.raises(StoreUnusable, match=named) as caught:
        await opened(KIND, **{"redisHost": redis.address, **metadata})
    assert "secret" not in str(caught.value)


async def test_a_newer_format_is_refused(opened, redis):
    with client(redis) as raw:
        raw.hset("perdure:default:newer:meta", "format", 2)
        with pytest.raises(StoreUnusable, match=r"format 2.*Upgrade Perdure"):
            await opened(KIND, redisHost=HOST, redisPort=redis.port, app_id="newer")
        assert raw.hgetall("perdure:default:newer:meta") == {"format": "2"}


async def test_a_key_of_the_wrong_type_fails_its_own_write_before_anything_changes(opened, redis):
    store = await opened(KIND, redisHost=redis.address, app_id="clobbered")
    await store.commit(first := create())
    with client(redis) as raw:
        raw.set("perdure:default:clobbered:entries:0:order", "x")
    writes = [create("a"), following(first, put=[(HISTORY, 0, b"")]), create("b")]
    results = await asyncio.gather(*map(store.commit, writes), return_exceptions=True)
    assert [result and type(result) for result in results] == [None, StoreUnavailable, None]
    assert (await store.load("order", ())).summary == first.summary


async def test_logins_and_permissions(opened, tmp_path, caplog):
    with Redis(tmp_path, requirepass="secret") as server, client(server, password="secret") as raw:
        for password in ("", "wrong"):
            with pytest.raises(StoreUnusable, match="refused the login"):
                await opened(KIND, redisHost=server.address, redisPassword=password)
        await opened(KIND, redisHost=server.address, redisPassword="secret")
        assert not caplog.records

        rights = ["on", ">p", "~perdure:*", "+@read", "+@write", "+@scripting"]
        raw.execute_command("ACL", "SETUSER", "app", *rights)
        login = {"redisHost": server.address, "redisUsername": "app", "redisPassword": "p"}
        await (await opened(KIND, **login)).commit(create(put=[(HISTORY, 0, b"")]))
        assert "does not say whether it syncs" in caplog.text

        with pytest.raises(StoreUnusable, match=r"\+select"):
            await opened(KIND, **login, redisDB=1)
        raw.execute_command("ACL", "SETUSER", "app", "+select")
        await (await opened(KIND, **login, redisDB=1)).commit(create())

        raw.execute_command("ACL", "SETUSER", "app", "-zadd")
        with pytest.raises(StoreUnusable, match="denies a command"):
            await opened(KIND, **login)


async def test_tls_with_a_client_certificate(opened, tmp_path, monkeypatch):
    with Redis(tmp_path, tls=True) as server:
        anonymous = {"redisHost": server.address, "enableTLS": "true"}
        certified = anonymous | {
            "clientCert": server.tls.client_cert.read_text(),
            "clientKey": server.tls.client_key.read_text(),
        }
        with pytest.raises(StoreUnusable, match="not trusted"):
            await opened(KIND, **certified)
        await opened(KIND, **certified, insecureSkipTLSVerify="true")
        monkeypatch.setenv("SSL_CERT_FILE", str(server.tls.ca))
        await (await opened(KIND, **certified)).commit(create())
        for lacking in (anonymous, {"redisHost": server.address}):
            with pytest.raises(StoreUnavailable, match="enableTLS and clientCert"):
                await opened(KIND, **lacking)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"appendonly": "no"}, "appendonly off"),
        ({"appendfsync": "everysec"}, "appendfsync everysec"),
        ({"maxmemory": "1gb", "maxmemory_policy": "allkeys-lru"}, "may evict"),
        ({"rename_command": 'CONFIG ""'}, "does not say"),
    ],
)
async def test_a_server_that_may_lose_writes_is_warned_about(
    opened, tmp_path, caplog, settings, warning
):
    with Redis(tmp_path, **settings) as server:
        await (await opened(KIND, redisHost=server.address)).commit(create())
    [record] = caplog.records
    assert warning in record.getMessage()


async def test_full_memory_refuses_a_whole_write_and_still_allows_reads_and_purges(
    opened, tmp_path
):
    with Redis(tmp_path) as server, client(server) as raw:
        store = await opened(KIND, redisHost=server.address)
        await store.commit(first := create(put=[(HISTORY, 0, b"kept")]))
        raw.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="out of memory"):
            await store.commit(following(first, clear=(HISTORY,)))
        assert await store.load("order", [HISTORY]) == (first.summary, {HISTORY: {0: b"kept"}})
        await store.commit(deleting(first))
        raw.config_set("maxmemory", 0)
        await store.commit(first)


async def test_a_full_server_takes_only_the_purges_of_a_batch(opened, tmp_path):
    with Redis(tmp_path) as server, client(server) as raw:
        store = await opened(KIND, redisHost=server.address)
        live, parent, leaf = writes = [create(name) for name in ("live", "parent", "leaf")]
        await asyncio.gather(*map(store.commit, writes))
        raw.config_set("maxmemory", 1)
        connections = raw.info()["total_connections_received"]
        tombstone = following(parent, status=Status.PURGED, put=[(Section.OUTBOX, 0, b"purge")])
        writes = [following(live), tombstone, create("new", status=Status.PURGED), deleting(leaf)]
        results = await asyncio.gather(*map(store.commit, writes), return_exceptions=True)
        assert [result and type(result) for result in results] == [StoreFull, None, StoreFull, None]
        assert (await store.load("parent", ())).summary == tombstone.summary
        assert (await store.load("live", ())).summary == live.summary
        assert raw.info()["total_connections_received"] == connections


@pytest.mark.parametrize(
    "refusal",
    [
        "ERR Error running script (call to 5c4d): @user_script:2: script tried accessing "
        "undeclared key, key: k",
        "ERR Lua scripts without any input keys are not supported",
    ],
    ids=["Dragonfly", "ElastiCache Serverless"],
)
async def test_a_server_that_wants_keys_declared_is_recognised(opened, redis, monkeypatch, refusal):
    script = scripts.Script(f"return redis.error_reply({refusal!r})")
    monkeypatch.setattr(scripts, "REGISTER", script)
    with pytest.raises(StoreUnusable, match=r"declare their keys.*allow-undeclared-keys"):
        await opened(KIND, redisHost=redis.address)


async def test_a_server_that_restarts_empty_gets_its_identity_back(opened, tmp_path):
    with Redis(tmp_path, appendonly="no") as server:
        store = await opened(KIND, redisHost=server.address)
        server.kill()
        with pytest.raises(StoreUnavailable):
            await store.load("order", ())
        server.start()
        await store.commit(create())
        assert (await opened(KIND, redisHost=server.address)).identity == store.identity


async def test_a_member_of_a_cluster_is_refused(opened, tmp_path):
    with (
        Redis(tmp_path, cluster_enabled="yes", cluster_port=free_port()) as server,
        pytest.raises(StoreUnusable, match="Cluster is not supported"),
    ):
        await opened(KIND, redisHost=server.address)


async def test_sentinels_lead_to_the_master_before_and_after_a_fail_over(opened, tmp_path, caplog):
    with (
        Redis(tmp_path / "master", repl_diskless_sync_delay=0) as master,
        Redis(tmp_path / "replica", replicaof=f"{HOST} {master.port}") as replica,
        client(master) as raw,
    ):
        eventually(lambda: raw.wait(1, 100))
        with pytest.raises(StoreUnavailable, match="replica"):
            await opened(KIND, redisHost=replica.address)
        with (
            Redis(tmp_path / "sentinel", sentinel_of=master, requirepass="s") as sentinel,
            client(sentinel, password="s") as control,
        ):
            hosts = f"{HOST}:{free_port()},{sentinel.address}"
            metadata = {"redisHost": sentinel.address, "failover": "true", "sentinelPassword": "s"}
            with pytest.raises(StoreUnusable, match="knows no master"):
                await opened(KIND, **metadata, sentinelMasterName="other")
            metadata |= {"redisHost": hosts, "redisType": "cluster"}
            store = await opened(KIND, **metadata, sentinelMasterName="main")
            assert "fail-over can lose" in caplog.text
            await store.commit(first := create())
            raw.set("marker", 1)
            assert raw.wait(1, 0) == 1

            def fail_over():
                with suppress(ResponseError):  # It has not met the replica yet.
                    return control.execute_command("SENTINEL", "FAILOVER", "main")

            eventually(fail_over)
            # The old master stays up, and only the sentinel can say that it is deposed.
            with client(replica) as promoted:
                eventually(lambda: promoted.info()["role"] == "master")
                [key] = promoted.keys("*:instance:order")
                promoted.hset(key, "header", "promoted")
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while (await store.load("order", ())).summary.header != b"promoted":  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            master.kill()
            await store.commit(following(first))


async def test_sentinels_are_asked_again_after_any_failure_which_is_logged_once(
    monkeypatch, caplog
):
    answers = [TimeoutError(), ValueError(), ValueError(), (HOST, 7), asyncio.CancelledError()]

    async def ask():
        if isinstance(answer := answers.pop(0), BaseException):
            raise answer
        return answer

    polling = driver.RedisDriver(settings.read(Metadata(KIND, {"redishost": HOST})), "n", "a")
    monkeypatch.setattr(driver, "SENTINEL_POLL_INTERVAL", 0)
    monkeypatch.setattr(polling, "_ask_sentinels", ask)
    with pytest.raises(asyncio.CancelledError):
        await polling.follow_sentinels()
    assert polling._master == (HOST, 7)
    assert caplog.text.count("would go unnoticed") == 1
