"""The keys of a `crypto.dapr.localstorage` Component: one file each, in one directory."""

import asyncio
import base64
import json
import os
import re
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from perdure.manifests.problems import quoted
from perdure.manifests.schema.component import parse_key
from perdure.manifests.schema.workflow import is_key_name
from perdure_sidecar.payloads import encryption
from perdure_sidecar.payloads.protocol import BlobUnavailable, Cipher

LARGEST_KEY_FILE = 64 << 10
SMALLEST_RSA_BITS = 2048
TIMEOUT_SECONDS = 10.0

_AES_BYTES = (16, 24, 32)


class KeyDirectory:
    """The keys of one `crypto.dapr.localstorage` Component, for `ComponentBlobStores`.

    It reads a key's file on each use, so a key that is put back works without a restart. It refuses
    a name that leads outside the directory.
    """

    def __init__(self, component: str, path: Path) -> None:
        self._component = component
        self._path = path
        self._parsed: dict[str, tuple[bytes, Cipher]] = {}

    async def cipher(self, name: str) -> Cipher:
        """Raises `BlobUnavailable`."""
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await asyncio.to_thread(self._read, name)
        except OSError as error:
            cause = (
                f"it cannot be read from {self._path.absolute()} ({error.strerror or 'timed out'})"
                ". Put the file there, and let the sidecar's user read it."
            )
        except _BadKey as error:
            cause = str(error)
        raise BlobUnavailable(
            f"The key {quoted(name)} of the Component {quoted(self._component)} cannot be used: "
            + cause
        )

    def _read(self, name: str) -> Cipher:
        directory = Path(os.path.realpath(self._path))
        # A mounted Secret's files are links, and they lead to a directory within this one.
        if (
            not is_key_name(name)
            or directory not in Path(os.path.realpath(directory / name)).parents
        ):
            raise _BadKey("it is outside the Component's path. Put the file itself there.")
        with (directory / name).open("rb") as file:
            content = file.read(LARGEST_KEY_FILE + 1)
        if len(content) > LARGEST_KEY_FILE:
            raise _BadKey("the file is too large for a key. Check its name.")
        if name not in self._parsed or self._parsed[name][0] != content:
            self._parsed[name] = content, _parse(content)
        return self._parsed[name][1]


class RsaCipher:
    """The `Cipher` that `KeyDirectory` returns for an RSA private key.

    Each payload is encrypted with a fresh AES key, which is wrapped with RSA-OAEP and stored after
    the header.
    """

    def __init__(self, key: rsa.RSAPrivateKey) -> None:
        self._key = key
        self._padding = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)
        public = key.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.PKCS1
        )
        self._header = encryption.header_for(public)

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        data_key = AESGCM.generate_key(256)
        wrapped = self._key.public_key().encrypt(data_key, self._padding)
        return encryption.seal(AESGCM(data_key), self._header + wrapped, data, context)

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        start = len(encryption.known_header(data, [self._header]))
        end = start + (self._key.key_size + 7) // 8
        try:
            data_key = AESGCM(self._key.decrypt(data[start:end], self._padding))
        except ValueError:
            raise encryption.altered() from None
        return encryption.unseal(data_key, data[:end], data, context)


class _BadKey(Exception):
    """The text gives the cause and the remedy, and nothing of the key."""


def _parse(content: bytes) -> Cipher:
    text = content.decode("utf-8-sig", "replace").strip()
    if "-----BEGIN " in text:
        return RsaCipher(_rsa_key(text))
    if text.startswith("{") and '"kty"' in text:
        readings = [_jwk(text)]
    else:
        readings = [parse_key(text), _base64(text), content, content.rstrip(b"\r\n")]
    for key in readings:
        if key and len(key) in _AES_BYTES:
            return encryption.AesCipher(key)
    raise _BadKey(
        "it is not 16, 24 or 32 bytes, whether raw, in hexadecimal, in Base64 or as a JWK of type "
        "oct, nor an RSA private key in PEM. Make one with 'openssl rand -hex 32'."
    )


def _jwk(text: str) -> bytes | None:
    try:
        key = json.loads(text)
        return _base64(key["k"]) if key["kty"] == "oct" else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _base64(text: str) -> bytes | None:
    match = re.fullmatch(r"([A-Za-z0-9+/_-]{22}|[A-Za-z0-9+/_-]{32}|[A-Za-z0-9+/_-]{43})=*", text)
    return base64.urlsafe_b64decode(f"{match[1]}==") if match else None


def _rsa_key(text: str) -> rsa.RSAPrivateKey:
    try:
        key = serialization.load_pem_private_key(text.encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, rsa.RSAPrivateKey) or key.key_size < SMALLEST_RSA_BITS:
        raise _BadKey(
            f"it is not an RSA private key of {SMALLEST_RSA_BITS} bits or more, without a "
            "passphrase. Give one, since the sidecar has to decrypt what it encrypts."
        )
    return key
