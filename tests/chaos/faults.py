"""Each fault lasts as long as its `with` block, and leaves everything running again."""

from contextlib import contextmanager


@contextmanager
def killed(*processes):
    for process in processes:
        process.kill()
    yield
    for process in processes:
        process.start()


@contextmanager
def frozen(process):
    process.freeze()
    try:
        yield
    finally:
        process.thaw()


@contextmanager
def partitioned(links, rng):
    """What was sent meanwhile either arrives late, or is lost with its connection."""
    lose = rng.random() < 0.5
    for link in links:
        link.partition()
    try:
        yield
    finally:
        for link in links:
            if lose:
                link.cut()
            link.heal()


@contextmanager
def restarted_after(kill, replica):
    kill()
    yield
    replica.start()


def replica_faults(replica, rng):
    sidecar = replica.sidecar
    every_link = [*sidecar.scheduler_links, sidecar.peer_link, sidecar.store_link]
    return {
        "kill the sidecar": lambda: restarted_after(replica.kill_sidecar, replica),
        "kill the worker": lambda: restarted_after(replica.kill_worker, replica),
        "kill the sidecar and the worker": lambda: killed(replica),
        "freeze the sidecar": lambda: frozen(sidecar),
        "cut off from the schedulers": lambda: partitioned(sidecar.scheduler_links, rng),
        "cut off from its peers' calls": lambda: partitioned([sidecar.peer_link], rng),
        "cut off from PostgreSQL": lambda: partitioned([sidecar.store_link], rng),
        "cut off from all three": lambda: partitioned(every_link, rng),
    }


def server_faults(cluster, rng):
    number = rng.randrange(len(cluster.schedulers))
    scheduler, member = cluster.schedulers[number], rng.choice(cluster.etcd.members)
    inbound = [sidecar.scheduler_links[number] for sidecar in cluster.sidecars]
    return {
        "kill a scheduler": lambda: killed(scheduler),
        "kill every scheduler": lambda: killed(*cluster.schedulers),
        "freeze a scheduler": lambda: frozen(scheduler),
        "cut a scheduler off from etcd": lambda: partitioned(scheduler.etcd_links, rng),
        "cut a scheduler off from the sidecars": lambda: partitioned(inbound, rng),
        "kill an etcd member": lambda: killed(member),
        "freeze an etcd member": lambda: frozen(member),
        "kill PostgreSQL": lambda: killed(cluster.postgres),
    }


def deal(names, count, rng):
    """Every name comes up once before any comes up twice."""
    dealt = []
    while len(dealt) < count:
        dealt += rng.sample(list(names), len(names))
    return dealt[:count]
