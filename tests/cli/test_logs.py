import json
import logging
import re
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.logs import MAX_FIELD_CHARACTERS, Formatter

PAIR = re.compile(r'(\S+?)=("(?:\\.|[^"\\])*"|\S+)(?: |$)')


def line(message, as_json, **fields):
    record = logging.makeLogRecord({"name": "perdure.x", "msg": message, **fields})
    record.levelno, record.levelname = logging.INFO, "INFO"
    return Formatter(as_json, {"app_id": "orders"}).format(record)


def pairs(text):
    return {k: json.loads(v) if v.startswith('"') else v for k, v in PAIR.findall(text)}


def test_the_text_form():
    assert line("all well", False, created=0.5, count=2, fast=True, level="x") == (
        'time=1970-01-01T00:00:00.500000Z level=info msg="all well" scope=perdure.x '
        "app_id=orders count=2 fast=true fields.level=x"
    )


def test_a_long_field_keeps_its_ends_and_says_that_it_was_cut():
    text = "first" + "x" * 1_000_000 + "last"
    for as_json, parse in ((False, pairs), (True, json.loads)):
        fields = parse(line(text, as_json, names=[text], exc_info=(OSError, OSError(text), None)))
        for key in ("msg", "names", "traceback"):
            assert len(fields[key]) <= MAX_FIELD_CHARACTERS
            assert re.search(r"firstx+\.\.\.\(cut\)\.\.\.x+last", fields[key])


@settings(derandomize=True, deadline=None)
@given(st.text() | st.text('"\\ =a\n\x1b\x7f\x9b\u2028\u202e'))
def test_any_text_stays_in_its_field_and_on_its_line(text):
    for as_json, parse in ((False, pairs), (True, json.loads)):
        written = line(text, as_json, instance_id=text)
        assert written.isprintable()
        fields = parse(written)
        assert list(fields) == ["time", "level", "msg", "scope", "app_id", "instance_id"]
        assert fields["msg"] == fields["instance_id"] == text


def test_levels_and_tracebacks():
    script = """
import logging, pathlib
from perdure import logs
logs.configure("DEBUG", True, app_id="orders")
logging.getLogger("aiohttp").info("a library's chatter")
logging.getLogger("perdure_sidecar.x").debug("ours", extra={"path": pathlib.Path("p")})
logging.getLogger("aiohttp").critical("failed", exc_info=KeyError("k"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    ours, failed = map(json.loads, done.stderr.splitlines())
    assert (ours["level"], ours["path"], ours["app_id"]) == ("debug", "p", "orders")
    assert (failed["level"], failed["traceback"]) == ("fatal", "KeyError: 'k'")
