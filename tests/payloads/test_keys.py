import base64
import json

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa

from perdure_sidecar.payloads.encryption import AesCipher
from perdure_sidecar.payloads.keys import KeyDirectory
from perdure_sidecar.payloads.protocol import BlobCorrupt, BlobUnavailable


async def cipher_of(directory, content):
    (directory / "key").write_bytes(content)
    return await KeyDirectory("vault", directory).cipher("key")


@pytest.mark.parametrize("size", [16, 24, 32])
async def test_a_key_is_the_same_however_it_is_saved(tmp_path, size):
    key = b"\xfb\xff" + bytes(range(size - 3)) + b"\n"
    sealed = AesCipher(key).encrypt(b"payload", b"")
    unpadded = base64.urlsafe_b64encode(key).rstrip(b"=")
    jwk = json.dumps({"kty": "oct", "k": unpadded.decode()}, indent=1).encode()
    texts = [key.hex().encode(), base64.b64encode(key), unpadded, jwk]
    for content in key, *texts, *(b"\xef\xbb\xbf" + text + b"\r\n" for text in texts):
        assert (await cipher_of(tmp_path, content)).decrypt(sealed, b"") == b"payload"


async def test_an_rsa_key_wraps_a_fresh_one(tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    cipher = await cipher_of(tmp_path, private)
    sealed = cipher.encrypt(b"payload", b"here")
    assert cipher.decrypt(sealed, b"here") == b"payload"
    for changed, context in (sealed, b"there"), (sealed[:100], b"here"), (sealed[:-1], b"here"):
        with pytest.raises(BlobCorrupt):
            cipher.decrypt(changed, context)
    with pytest.raises(BlobUnavailable):
        cipher.decrypt(AesCipher(bytes(16)).encrypt(b"payload", b"here"), b"here")
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.PKCS1)
    with pytest.raises(BlobUnavailable, match="not an RSA private key"):
        await cipher_of(tmp_path, public)


@pytest.mark.parametrize(
    "content",
    [b"", b"s3cret", b'{"kty": "EC", "k": "s3cret"}', b'{"kty": s3cret!}', b"s3" * 40000],
    ids=range(5),
)
async def test_what_is_no_key_is_refused_and_not_repeated(tmp_path, content):
    with pytest.raises(BlobUnavailable, match="key 'key' of the Component 'vault'") as caught:
        await cipher_of(tmp_path, content)
    assert "s3" not in str(caught.value)


async def test_names_stay_in_the_directory_as_a_mounted_secrets_links_do(tmp_path):
    (data := tmp_path / "keys" / "..data").mkdir(parents=True)
    for file in data / "key", tmp_path / "outside":
        file.write_text("ab" * 16)
        (data.parent / f"to-{file.name}").symlink_to(file)
    (data.parent / "loop").symlink_to("loop")
    keys = KeyDirectory("vault", data.parent)
    assert (await keys.cipher("to-key")).encrypt(b"", b"")
    for name in "../outside", str(tmp_path / "outside"), "to-outside", "", "a\0":
        with pytest.raises(BlobUnavailable, match="outside the Component's path"):
            await keys.cipher(name)
    with pytest.raises(BlobUnavailable, match="cannot be read"):
        await keys.cipher("loop")


async def test_a_key_that_is_put_back_is_used(tmp_path):
    keys, sealed = KeyDirectory("vault", tmp_path), AesCipher(b"\xab" * 16).encrypt(b"x", b"")
    with pytest.raises(BlobUnavailable, match="Put the file there"):
        await keys.cipher("key")
    (tmp_path / "key").write_text("cd" * 16)
    with pytest.raises(BlobUnavailable, match="Put the earlier key back"):
        (await keys.cipher("key")).decrypt(sealed, b"")
    (tmp_path / "key").write_text("ab" * 16)
    assert (await keys.cipher("key")).decrypt(sealed, b"") == b"x"
