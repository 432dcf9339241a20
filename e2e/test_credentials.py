"""The database's password is rotated while orders are being placed."""

from e2e import manifests
from e2e.cluster import Namespace, container_statuses, eventually, name_of

DEFAULT = Namespace("default")


def sql(statement):
    psql = ("psql", "--host=127.0.0.1", "--username=postgres", "-XAtc", statement)
    return DEFAULT.kubectl("exec", "postgres-0", "--", "env", "PGPASSWORD=example", *psql)


def test_a_rotated_password_reaches_running_sidecars(shop, orders):
    pods = [name_of(pod) for pod in shop.pods("worker") + shop.pods("client")]

    def restarts():
        return [container_statuses(shop.get("pod", pod))["daprd"]["restartCount"] for pod in pods]

    def renewals():
        return [shop.kubectl("logs", pod, "-c", "daprd").count("took the new") for pod in pods]

    def hand_over(**credentials):
        expected = [count + 1 for count in renewals()]
        shop.apply(*manifests.state_store("shop-database", **credentials))
        eventually(lambda: renewals() == expected)
        orders.wait_for_more()

    before = restarts()
    sql("CREATE USER shop SUPERUSER PASSWORD 'first'")
    hand_over(user="shop", password="first")
    sql("ALTER USER shop PASSWORD 'second'")
    hand_over(user="shop", password="second")
    orders.check_that_all_finish()

    # Connections outlive their password, so only new ones show which the sidecars have.
    sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'shop'")
    eventually(lambda: int(sql("SELECT count(*) FROM pg_stat_activity WHERE usename = 'shop'")))
    assert restarts() == before
    assert shop.get("configuration/shop")["status"]["sidecars"]["needRestart"] == 0
