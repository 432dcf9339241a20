"""The simulated app's code. The stock SDK's own executor replays it."""

from datetime import timedelta

from dapr.ext.workflow._durabletask import task

SECRET = "s3cret-payload"
"""In every payload, so that a leak into etcd or a log can be seen."""

DETACH = "detach"
"""The Python SDK has no detached workflows, so the worker turns this activity into one."""

FAILS = "fails"
"""An activity with this label raises."""

TIMED = "timed"
TIMEOUT = 3
"""The simulation's policy gives the activity `TIMED` this many seconds."""


def step(ctx, label, seconds=0, name="echo", app=None):
    """An activity that returns its label, so that an outcome given to the wrong task shows."""
    return ctx.call_activity(name, input=[label, seconds, SECRET], app_id=app)


def chain(ctx, plan):
    labels = []
    for i in range(plan["steps"]):
        label = f"{plan.get('label', '')}{i}"
        labels.append((yield step(ctx, label, plan.get("seconds", 0), app=plan.get("app"))))
    return labels


def retired(ctx, plan):
    """A release may lack it."""
    return (yield from chain(ctx, plan))


def fan(ctx, plan):
    name, app = plan.get("name", "echo"), plan.get("app")
    steps = [step(ctx, i, plan.get("seconds", 0), name, app) for i in range(plan["steps"])]
    return (yield task.when_all(steps))


def sleeper(ctx, seconds):
    yield step(ctx, "before")
    yield ctx.create_timer(timedelta(seconds=seconds))
    return (yield step(ctx, "after"))


def approval(ctx, timeout):
    try:
        limit = timedelta(seconds=timeout) if timeout else None
        return (yield ctx.wait_for_external_event("approve", timeout=limit))
    except TimeoutError:
        return "timed out"


def collector(ctx, seen):
    """Continues as new after each event, leaving an activity behind under the same task id."""
    generation = len(seen)
    unawaited = step(ctx, f"straggler {generation}", 0.5)
    event = yield ctx.wait_for_external_event("item")
    if unawaited.is_complete and unawaited.get_result() != f"straggler {generation}":
        raise AssertionError(f"generation {generation} got {unawaited.get_result()!r}")
    if event == "last":
        return seen
    return ctx.continue_as_new([*seen, event], save_events=True)


def family(ctx, plan):
    """Children side by side, then two in a row under one id, then a detached one."""

    def child(label, instance_id=None):
        return ctx.call_sub_orchestrator(
            "chain", input={"steps": 1, "label": label}, instance_id=instance_id, app_id=app
        )

    app = plan.get("app")
    results = yield task.when_all([child(f"c{i}-") for i in range(plan["children"])])
    for label in ("first-", "second-"):
        results.append((yield child(label, f"{ctx.instance_id}/fixed")))
    ctx.call_activity(DETACH, input={"steps": 1}, app_id=app)
    yield step(ctx, "last")
    return results


def tree(ctx, plan):
    """Its children wait for ever."""
    children = [
        ctx.call_sub_orchestrator("approval", input=0, app_id=plan.get("app"))
        for _ in range(plan["children"])
    ]
    yield task.when_all(children)


def race(ctx, plan):
    """Returns the order in which its runners finished. The plan gives each one's seconds."""
    app, runners = plan.get("app"), {}
    if "activity" in plan:
        runners["activity"] = step(ctx, plan.get("label", "runner"), plan["activity"], app=app)
    if "child" in plan:
        steps = {"steps": 1, "seconds": plan["child"]}
        runners["child"] = ctx.call_sub_orchestrator("chain", input=steps, app_id=app)
    if "timer" in plan:
        runners["timer"] = ctx.create_timer(timedelta(seconds=plan["timer"]))
    for name in plan.get("events", ()):
        runners[name] = ctx.wait_for_external_event(name)
    finished = []
    while runners:
        winner = yield task.when_any(list(runners.values()))
        finished.append(next(name for name, runner in runners.items() if runner is winner))
        del runners[finished[-1]]
    return finished


def hurried(ctx, plan):
    """Its activity has a timeout."""
    try:
        return (yield step(ctx, "result", plan["seconds"], TIMED, plan.get("app")))
    except task.TaskFailedError as error:
        if error.details.error_type != "ActivityTimeout":
            raise
        return "timed out"


def spawner(ctx, plan):
    """Each generation leaves a child that waits for ever, and so does the last one."""
    if not (left := plan["rounds"]):
        return (yield ctx.wait_for_external_event("approve"))
    child_id = f"{ctx.instance_id}/{left}"
    ctx.call_sub_orchestrator("approval", input=0, instance_id=child_id, app_id=plan.get("app"))
    yield ctx.create_timer(timedelta(milliseconds=10))
    return ctx.continue_as_new(plan | {"rounds": left - 1})


def limited(ctx, plan):
    """It is under `maxRunning`, and keeps its slot through each round."""
    yield step(ctx, "work", plan["seconds"])
    if plan["rounds"]:
        return ctx.continue_as_new(plan | {"rounds": plan["rounds"] - 1})
    return "done"


def overdue(ctx, plan):
    """It has a timeout, and never finishes."""
    yield from tree(ctx, plan)


ALL = (
    limited,
    overdue,
    spawner,
    chain,
    retired,
    fan,
    sleeper,
    approval,
    collector,
    family,
    tree,
    race,
    hurried,
)
