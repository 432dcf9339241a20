"""Keeps Dapr's programs off the network. By default some of their ports are open to any host."""

import os
import sys

import psutil

_START_LOOPBACK = 'ip link set lo up && exec "$@"'


def is_isolated():
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def restart_isolated():
    """Replaces this process by the same command, in a network namespace with only loopback."""
    unprivileged = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    namespace = ["unshare", "--net", *unprivileged, "sh", "-c", _START_LOOPBACK, "sh"]
    os.execvp("unshare", [*namespace, sys.executable, *sys.orig_argv[1:]])
