"""The sidecar goes away and comes back, while the app stays up."""

from tests.support.waiting import eventually


def crash(app):
    app.sidecar.restart()
    app.await_connection()


def stop_and_start(app):
    assert app.sidecar.stop() == 0
    app.sidecar.start()
    app.await_connection()


def check_everything_goes_on(app, gate, interrupt):
    job = {"start": 0, "count": 6, "gate": gate.path}
    chain, parent = app.start("chain", job), app.start("parent", job | {"child": "chain"})
    collector = app.start("collect", {"count": 2})
    app.send(collector, 1)
    eventually(lambda: gate.entered == 2)
    sleeper = app.start("nap", 3)

    interrupt(app)

    gate.open()
    app.send(collector, 2)
    assert (app.output(chain), app.output(parent), app.output(collector)) == (6, 6, [1, 2])
    assert app.output(sleeper) >= 3000
    # Each has three steps behind the gate, and only the one that was running may be repeated.
    assert 6 <= gate.entered <= 8


def test_sidecar_killed(app, gates):
    check_everything_goes_on(app, gates[0], crash)


def test_sidecar_stopped(app, gates):
    check_everything_goes_on(app, gates[0], stop_and_start)


def test_sidecar_killed_in_a_fan_out_of_500(app, gates):
    gate = gates[0]
    instance = app.start("fanOut", {"count": 500, "gate": gate.path})
    # Ten is all that the JavaScript worker runs at once. It has more in its queue, and keeps them.
    eventually(lambda: gate.entered >= 10)
    crash(app)
    gate.open()
    assert app.output(instance) == list(range(1, 501))


def check_a_late_result_is_dropped(app, gates, interrupt):
    old, new = gates
    instance = app.start("chain", {"start": 100, "count": 1, "gate": old.path})
    eventually(lambda: old.entered)
    app.call("terminate", instance)
    assert app.call("wait", instance)["status"] == "TERMINATED"
    interrupt(app)
    app.start("chain", {"start": 200, "count": 1, "gate": new.path}, instance)
    eventually(lambda: new.entered)

    old.open()
    eventually(lambda: old.left)
    assert app.run("chain", {"start": 0, "count": 5}) == 5  # Its answers follow the late one.
    assert app.status(instance) == "RUNNING"
    new.open()
    assert app.output(instance) == 201


def test_late_result_for_a_reused_id(app, gates):
    check_a_late_result_is_dropped(app, gates, lambda app: None)


def test_late_result_for_a_reused_id_after_a_kill(app, gates):
    check_a_late_result_is_dropped(app, gates, crash)
