"""Calls Perdure's internal ports as the app shop/shop would, with whatever this pod was given.

It runs in Perdure's image, with a JSON plan as its argument, and prints each call's outcome.
"""

import json
import queue
import sys
from pathlib import Path

import grpc
from aetcd.rpc import RangeRequest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from perdure import delivery, job_messages
from perdure.transport import SCHEDULER, Identity
from perdure.transport.grpc.options import MESSAGE, PATH_PREFIX
from perdure.wire import jobs_pb2, operator_pb2, peers_pb2, state_pb2
from perdure_sidecar.cluster.forwarding import FORWARD

TOKEN = Path("/var/run/secrets/perdure.io/identity/token")
TIMEOUT = 30


def scheduler(channel):
    requests = queue.Queue()
    hello = jobs_pb2.Hello(namespace="shop", app_id="shop")
    requests.put(jobs_pb2.FromSidecar(hello=hello).SerializeToString())
    call = channel.stream_stream(PATH_PREFIX + job_messages.METHOD)
    frame = next(call(iter(requests.get, None), timeout=TIMEOUT))
    return "accepted" if frame[:1] == MESSAGE else frame[1:].decode()


def sidecar(channel):
    command = state_pb2.Command(app_id="shop", instance_id="private", read=state_pb2.Read())
    request = peers_pb2.Forward(command=command).SerializeToString()
    channel.unary_unary(PATH_PREFIX + FORWARD)(request, timeout=TIMEOUT)
    return "accepted"


def etcd(channel):
    request = RangeRequest(key=b"perdure/", range_end=b"perdure0", count_only=True)
    channel.unary_unary("/etcdserverpb.KV/Range")(request.SerializeToString(), timeout=TIMEOUT)
    return "accepted"


def operator(channel):
    key = ec.generate_private_key(ec.SECP256R1()).public_key()
    request = operator_pb2.FollowRequest(
        token=TOKEN.read_text() if TOKEN.exists() else "",
        namespace="shop",
        app_id="shop",
        configuration="shop",
        public_key=key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo),
    )
    call = channel.unary_stream(f"/{delivery.SERVICE}/{delivery.METHOD}")
    next(call(request.SerializeToString(), timeout=TIMEOUT))
    return "accepted"


CALLS = {call.__name__: call for call in (scheduler, sidecar, etcd, operator)}
SERVER_NAMES = {"scheduler": SCHEDULER.dns_name, "sidecar": Identity("shop", "shop").dns_name}


def outcome(service, address, roots, directory):
    own = [Path(directory, name).read_bytes() for name in ("tls.key", "tls.crt") if directory]
    tls = grpc.ssl_channel_credentials(roots.encode(), *own)
    name = SERVER_NAMES.get(service)
    options = [("grpc.ssl_target_name_override", name)] if name else []
    with grpc.secure_channel(address, tls, options) as channel:
        try:
            return CALLS[service](channel)
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"


if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    targets, directory = plan["targets"], plan["certificate"]
    print(json.dumps({name: outcome(name, *targets[name], directory) for name in targets}))
