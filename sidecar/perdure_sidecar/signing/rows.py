"""Signs an instance's row, and checks a stored one.

The signature is appended to the header, as a field that a sidecar which does not sign ignores. It
covers the app, the row, the rest of the header and the digest of each section. The row's status and
stall reason are left out, because they follow from the header. They can therefore show tampering
to listings, while everything that was signed stays as it was.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import tampering
from perdure_sidecar.core.records import Summary
from perdure_sidecar.core.tampering import Cause, Problem
from perdure_sidecar.signing.signer import BadSignature, Signer, UntrustedSigner

PURPOSE = "instance"
UNSIGNED = Problem(Cause.UNSIGNED, "it has no signature")
_OUTDATED = Problem(Cause.UNSIGNED, "it was last written without a signature")
_MALFORMED = Problem(Cause.MISMATCH, "its header was changed")


class Checked(NamedTuple):
    """What `check` found out about a stored row."""

    row: Summary
    """Without the signature, and with the status that the header gives, if there is a header."""
    header: st.Header | None = None
    """Present if the signature holds, or if there is none."""
    signed: st.SignedState | None = None
    """Present only if the signature holds."""
    problem: Problem | None = None


def sign(signer: Signer, row: Summary, digests: Sequence[bytes]) -> Summary:
    signed = st.SignedState(version=row.version, digests=digests)
    signed.signature.CopyFrom(signer.sign(PURPOSE, _covered(signer, row, digests)))
    return Summary._make((*row[:-1], row.header + _suffix(signed.SerializeToString())))


def check(signer: Signer, row: Summary) -> Checked:
    try:
        header = st.Header.FromString(row.header)
        signed = st.SignedState.FromString(header.signed_state)
    except DecodeError:
        return Checked(row, problem=_MALFORMED)
    stored, suffix = header.signed_state, _suffix(header.signed_state)
    header.ClearField("signed_state")
    # A sidecar that does not sign copies the signature of an earlier version into its own.
    if not stored or signed.version < row.version:
        if not header.format:
            return Checked(row, problem=_MALFORMED)
        row = tampering.unmarked(row._replace(header=header.SerializeToString()), header)
        return Checked(row, header, problem=_OUTDATED if stored else UNSIGNED)
    if not row.header.endswith(suffix) or signed.version != row.version:
        return Checked(row, problem=_MALFORMED)
    plain = row._replace(header=row.header.removesuffix(suffix))
    try:
        covered = _covered(signer, plain, signed.digests)
        signer.verify(PURPOSE, covered, signed.signature, signer.identity)
    except BadSignature as error:
        cause = Cause.UNTRUSTED if isinstance(error, UntrustedSigner) else Cause.MISMATCH
        return Checked(row, problem=Problem(cause, str(error)))
    return Checked(tampering.with_status_of(plain, header), header, signed)


def _suffix(signed_state: bytes) -> bytes:
    return st.Header(signed_state=signed_state).SerializeToString()


def _covered(signer: Signer, row: Summary, digests: Sequence[bytes]) -> bytes:
    fields = (
        *(signer.identity.namespace, signer.identity.app_id),
        *(row.instance_id, row.execution_id, row.version, row.name, row.parent_id),
        *(row.created_at, row.updated_at, bool(row.needs_worker), row.due_at),
        [digest.hex() for digest in digests],
    )
    return json.dumps(fields).encode() + row.header
