"""The helpers that run real servers, on which many other tests rest."""

import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.server_install import program
from tests.support.servers import Etcd

ROOT = Path(__file__).parents[2]


def python(code, *arguments):
    command = [sys.executable, "-c", f"from tests.support.servers import *\n{code}", *arguments]
    return subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def test_processes_never_draw_the_same_port():
    drawers = [python("print(*(free_port() for _ in range(100)))") for _ in range(3)]
    ports = [port for drawer in drawers for port in drawer.communicate()[0].split()]
    assert len(set(ports)) == 300


def test_a_server_dies_with_the_process_that_started_it(tmp_path):
    code = "import sys\nwith Redis(sys.argv[1]) as r: print(r.pid, flush=True); input()"
    with python(code, tmp_path) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        owner.kill()

    def alive():
        try:
            return server.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while alive():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_etcd_keeps_its_data_through_a_kill_and_not_through_a_wipe(tmp_path):
    with Etcd(tmp_path, tls=True) as etcd:

        def etcdctl(*arguments):
            tls = etcd.tls
            options = [f"--cacert={tls.ca}", f"--cert={tls.client_cert}", f"--key={tls.client_key}"]
            options += [f"--endpoints=https://{etcd.endpoints[0]}", "--command-timeout=60s"]
            command = [program("etcd", "etcdctl"), *options, *arguments]
            return subprocess.check_output(command, text=True).split()

        etcdctl("put", "key", "value")
        first = etcd.members[0]
        first.kill()
        assert not first.healthy()
        first.start()
        assert etcdctl("get", "key") == ["key", "value"]
        etcd.wipe()
        assert etcdctl("get", "key") == []
        pids = [member.pid for member in etcd.members]
    assert not any(map(psutil.pid_exists, pids))
