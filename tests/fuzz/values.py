"""Careless values, and messages of them that are built from the wire descriptors.

Most values are plausible, since a request that is refused at once reaches little of the sidecar.
"""

import json
import time
from random import Random

from google.protobuf.descriptor import FieldDescriptor

ODD_TEXTS = (
    *("", " ", "\0", "a\0b", "\n", "\r\n", "\x1b[2J", "\ufeff", "\U0010ffff", "ß", "İ", "😀", "٣"),
    *(".", "..", "/", "a/../b", "%", "%s %d", "{0}", "*", "[", "_", "\\", '"', "'; --", "a||b"),
    *("a:b", "a.b.c", "-1", "null", "(unreadable)", "(other)", "dapr.internal.x", "default"),
    *("perdure.continue-as-new-suggested", '{"__daprPayloadRef": {"v": 9}}', "[" * 300),
)
LENGTHS = (65, 254, 1024, 1025, 3000, 17_000, 70_000, 300_000)
ODD_INTEGERS = (-1, -2, 65_536, 10**9, 10**9 + 100_001, 2**31 - 1, -(2**31))
ODD_SECONDS = (
    *(0, -1, 2**31, 2**33, 2**53, 2**63 - 1, -(2**63), 2**63 // 10**6, -(2**63) // 10**6 - 1),
    *(253_402_300_798, 253_402_300_799, 253_402_300_800, -62_135_596_800, -62_135_596_801),
)
TIME_TEXTS = (
    *("2020-01-31T09:00:00Z", "2999-01-31T09:00:00+01:00", "1969-12-31T23:59:59.999999999Z"),
    *("0001-01-01T00:00:00Z", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999-23:59"),
    *("2020-01-31T09:00:00+99999999999999999999:00", "2020-01-31T09:00:00.infZ", "2020-02-30", "Z"),
    *("2020-01-31T09:00:00.1e999Z", "2020-01-31T09:00:00", "10000-01-01T00:00:00Z"),
)
EXPRESSIONS = (
    *("@every 1s", "* * * * *", "CRON_TZ=Pacific/Kiritimati * * * * * *", "@yearly"),
    *(
        "@every 2562047h",
        "0 0 30 2 *",
        "0 0 0 L 2 5L",
        "TZ=Etc/GMT+12 0 0 ? * 1#5",
        "CRON_TZ= @daily",
    ),
)
TRACE_PARENT = f"00-{'1' * 32}-{'2' * 16}-01"
UNKNOWN_FIELDS = (b"\xa0\x06\x01", b"\xb8\x3e\x01", b"\xfa\xff\x03\x03abc")
INSTANCES = 8


class Values:
    """Draws values from one random source. Its few instance IDs begin with `prefix`."""

    def __init__(self, seed, prefix, app_id):
        self.rng = Random(seed)
        self._prefix, self._app_id = prefix, app_id
        self.oddness = 0.1

    def chance(self, share):
        return self.rng.random() < share

    def pick(self, *choices):
        return self.rng.choice(choices)

    def text(self, name):
        """A text for the field or the parameter of that name."""
        name = name.lower().replace("_", "")
        if self.chance(self.oddness):
            if self.chance(0.6):
                return self.rng.choice(ODD_TEXTS)
            # Random digits do not compress, as they would in an index.
            length = self.rng.choice(LENGTHS)
            return self.pick(self.rng.randbytes(length).hex()[:length], "é" * (length // 2))
        if name.endswith("appid"):
            return self.pick(self._app_id, self._app_id, "")
        if name.endswith("namespace"):
            return "default"
        if name.endswith("executionid"):
            return self.rng.randbytes(8).hex()
        if name.endswith("id") or name == "parent":
            return f"{self._prefix}{self.rng.randrange(INSTANCES)}"
        if name in ("schedule", "cron"):
            return self.rng.choice(EXPRESSIONS)
        if name == "traceparent":
            return TRACE_PARENT
        if name in ("input", "output", "result", "data", "eventdata", "customstatus"):
            return json.dumps(self.pick(None, 7, {"a": ["b"]}, "x" * 3000))
        return self.pick("order", "approve", "Approve")

    def integer(self):
        return self.rng.choice(ODD_INTEGERS) if self.chance(self.oddness) else self.rng.randrange(6)

    def message(self, kind):
        self.oddness = self.pick(0, 0.05, 0.15, 0.5)
        self.fill(message := kind(), "")
        return message

    def serialized(self, message):
        raw = message.SerializeToString()
        if raw and self.chance(0.02):
            return raw[: self.rng.randrange(len(raw))] + self.rng.randbytes(3)
        return raw

    def fill(self, message, name):
        message.SetInParent()
        descriptor = message.DESCRIPTOR
        if descriptor.name == "Timestamp":
            odd = self.chance(3 * self.oddness)
            message.seconds = self.rng.choice(ODD_SECONDS) if odd else int(time.time()) - 1
            message.nanos = self.integer()
        elif descriptor.name == "StringValue":
            message.value = self.text(name)
        elif descriptor.name == "TaskFailureDetails":
            for depth in range(self.pick(1, 1, 1, 3, 17, 94, 96, 97, 98, 99)):
                message = message.innerFailure if depth else message
                message.errorType = "Error"
                if depth < 3:
                    message.errorMessage, message.stackTrace.value = self.text(""), self.text("")
        else:
            chosen = {
                group.name: self.rng.choice(list(group.fields)) for group in descriptor.oneofs
            }
            for field in descriptor.fields:
                group = field.containing_oneof
                if group and len(group.fields) > 1:
                    wanted = chosen[group.name] == field and not self.chance(0.02)
                else:
                    wanted = self.chance(0.4 if field.has_presence else 1 - self.oddness / 2)
                if wanted:
                    self._set(message, field)
        if self.chance(self.oddness / 2):
            message.MergeFromString(self.rng.choice(UNKNOWN_FIELDS))

    def _set(self, message, field):
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value[self.text("key")] = self.text("value")
            value["dapr.workflow.start_time"] = self.pick("", self.rng.choice(TIME_TEXTS))
        elif field.is_repeated:
            for _ in range(self.pick(0, 1, 1, 2, 4)):
                if field.message_type:
                    self.fill(value.add(), field.name)
                else:
                    value.append(self._scalar(field))
        elif field.message_type:
            self.fill(value, field.name)
        else:
            setattr(message, field.name, self._scalar(field))

    def _scalar(self, field):
        match field.type:
            case FieldDescriptor.TYPE_STRING:
                return self.text(field.name)
            case FieldDescriptor.TYPE_BYTES:
                return b"\xff\xfe" if self.chance(0.05) else self.text(field.name).encode()
            case FieldDescriptor.TYPE_BOOL:
                return self.chance(0.5)
            case FieldDescriptor.TYPE_ENUM if not self.chance(self.oddness):
                return self.rng.choice(list(field.enum_type.values)).number
            case FieldDescriptor.TYPE_UINT32:
                return self.integer() % 2**32
        return self.integer()
