"""Certificate files: what is accepted, what is refused and why, and replacing them."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.transport import SCHEDULER, Handlers, Identity, Refused, Unreachable, tls
from perdure.transport.grpc import BadCertificate, GrpcTransport
from tests.support.certificates import BOTH_USAGES, Authority

ORDERS = Identity("shop", "orders")
URI = ORDERS.uri("example.test")


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
async def process():
    transports = []

    def start(files):
        transports.append(GrpcTransport(files))
        return transports[-1]

    yield start
    for transport in transports:
        await transport.close()


async def serve(transport):
    async def who(_request, caller):
        return str(caller).encode()

    handlers = Handlers()
    handlers.add_unary("test.Who", who)
    return (await transport.serve("127.0.0.1:0", handlers)).address


def who(transport, address):
    return transport.call(address, "test.Who", b"", expect=SCHEDULER, timeout=30)


def overwrite(files, others, *parts):
    for part in parts:
        getattr(files, part).write_bytes(getattr(others, part).read_bytes())


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"days": (-9, -2)}, "expired at .* Replace it"),
        ({"days": (2, 9)}, "not valid until .* clock"),
        ({"uris": []}, "names no identity.*/ns/shop/orders"),
        ({"uris": [URI, SCHEDULER.uri("example.test")]}, "exactly one URI"),
        ({"uris": [SCHEDULER.uri("example.test")]}, "of the scheduler, but .* shop/orders"),
        ({"hosts": []}, r"must have the DNS name orders\.shop\.perdure\.internal"),
        ({"hosts": [ORDERS.dns_name, SCHEDULER.dns_name]}, "no other under"),
        ({"hosts": ["*.shop.perdure.internal"]}, "no wildcard"),
        ({"usages": BOTH_USAGES[:1]}, "both serverAuth and clientAuth"),
        ({"key": ed25519.Ed25519PrivateKey.generate()}, "RSA, P-256 or P-384"),
    ],
)
def test_a_wrong_certificate_is_explained(authority, options, advice):
    files = authority.issue(ORDERS, **options)
    with pytest.raises(BadCertificate, match=advice) as error:
        GrpcTransport(files, identity=ORDERS)
    assert str(files.cert.with_suffix("")) in str(error.value)


@pytest.mark.parametrize("part", ["cert", "key", "ca"])
def test_a_wrong_file_is_named(authority, tmp_path, part):
    files, path = authority.issue(ORDERS), tmp_path / "wrong.pem"
    with pytest.raises(BadCertificate, match=r"Cannot read .*wrong\.pem: No such file"):
        GrpcTransport(replace(files, **{part: path}))
    for content in (b"", b"\xff\0", b"-----BEGIN CERTIFICATE-----\n"):
        path.write_bytes(content)
        with pytest.raises(BadCertificate, match=r"wrong\.pem is not a PEM"):
            GrpcTransport(replace(files, **{part: path}))
    overwrite(files, Authority(tmp_path / "theirs").issue(ORDERS), part)
    with pytest.raises(BadCertificate, match="not issued by" if part == "ca" else "not the key"):
        GrpcTransport(files)


def test_files_saved_on_windows_read_the_same(authority):
    files = authority.issue(ORDERS)
    clean = tls.load(files)
    for path in (files.cert, files.key, files.ca):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert tls.load(files) == clean


@pytest.mark.parametrize("kind", ["rsa", "p-384"])
async def test_other_keys_and_intermediates_work(authority, tmp_path, process, kind):
    key = (
        rsa.generate_private_key(65537, 2048)
        if kind == "rsa"
        else ec.generate_private_key(ec.SECP384R1())
    )
    intermediate = Authority(tmp_path / "intermediate", authority)
    address = await serve(process(intermediate.issue(SCHEDULER, key=key)))
    assert await who(process(intermediate.issue(ORDERS, key=key)), address) == b"shop/orders"


async def test_each_end_rejects_another_authority(authority, tmp_path, process):
    theirs = Authority(tmp_path / "theirs")
    both = tmp_path / "both.crt"
    both.write_bytes(authority.ca.read_bytes() + theirs.ca.read_bytes())
    wary, trusting = authority.issue(SCHEDULER), replace(theirs.issue(SCHEDULER), ca=both)
    for server, caller in ((wary, trusting), (trusting, wary)):
        with pytest.raises(Unreachable):
            await who(process(caller), await serve(process(server)))


async def test_a_caller_whose_certificate_names_nobody_is_refused(authority, process, monkeypatch):
    address = await serve(process(authority.issue(SCHEDULER)))
    monkeypatch.setattr(tls, "_check_names", lambda *_: ORDERS)
    with pytest.raises(Refused, match="names no identity"):
        await who(process(authority.issue(ORDERS, uris=[])), address)


async def test_replaced_files_are_used_without_a_restart(authority, tmp_path, process, caplog):
    successor = Authority(tmp_path / "successor")
    served, calling = authority.issue(SCHEDULER), authority.issue(ORDERS)
    next_served, next_calling = successor.issue(SCHEDULER), successor.issue(ORDERS)
    address, caller = await serve(process(served)), process(calling)
    early = process(authority.issue(ORDERS))

    overwrite(served, next_served, "cert")
    assert await who(early, address) == b"shop/orders"
    assert "keeping the previous certificate" in caplog.text
    assert await who(caller, address) == b"shop/orders"

    overwrite(served, next_served, "key", "ca")
    overwrite(calling, next_calling, "cert", "key")
    assert await who(process(next_calling), address) == b"shop/orders"
    fresh = await serve(process(next_served))
    assert await asyncio.gather(who(caller, address), who(caller, fresh)) == [b"shop/orders"] * 2


names = st.text("aA.-x_/%é", min_size=1, max_size=4) | st.sampled_from(["scheduler", "a" * 64])
identities = st.builds(Identity, names, names) | st.just(SCHEDULER)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sets(identities, min_size=20))
def test_no_two_identities_share_a_name(group):
    assert len({identity.dns_name.lower() for identity in group}) == len(group)
    assert {Identity.from_uri(identity.uri("example.test")) for identity in group} == group


def test_the_protocol_and_the_simulated_network_do_not_load_grpc():
    code = "import sys, tests.support.memory_transport; sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
