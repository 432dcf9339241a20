from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.jobs import JobKey
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.management import cursors, events, views
from perdure_sidecar.core.envelopes import Ref, enclose


class Watched(list):
    reads = 0

    def __getitem__(self, position):
        self.reads += 1
        return super().__getitem__(position)


def test_a_page_of_a_long_history_reads_little_more_than_itself():
    history = Watched()
    for n in range(5000):
        history.append(pb.HistoryEvent(eventId=n, taskScheduled={"name": f"step-{n}"}))
        history.append(pb.HistoryEvent(eventId=-1, taskCompleted={"taskScheduledId": n}))

    page = list(events.described(history, 9001, 100, 0, "orders"))

    assert [event["name"] for event in page[:3]] == ["step-4500", "step-4501", "step-4501"]
    assert (len(page), history.reads) == (100, 101)


def test_every_kind_of_event_can_be_shown():
    kinds = [field.name for field in pb.HistoryEvent.DESCRIPTOR.oneofs_by_name["eventType"].fields]
    history = [*(pb.HistoryEvent(**{kind: {}}) for kind in kinds), pb.HistoryEvent()]

    shown = list(events.described(history, 0, 100, 0, "orders"))

    assert [event["type"] for event in shown] == [*kinds, "unknown"]
    assert len({tuple(event) for event in shown}) == 1


def test_an_attempt_its_outcome_and_its_back_off_name_their_call():
    call = {"taskExecutionId": "call"}
    history = [
        pb.HistoryEvent(eventId=1, taskScheduled=call),
        pb.HistoryEvent(eventId=-1, taskFailed={"taskScheduledId": 1}),
        pb.HistoryEvent(eventId=2, timerCreated={"activityRetry": call}),
        pb.HistoryEvent(eventId=3, timerCreated={}),
    ]

    shown = events.described(history, 0, 4, 0, "orders")

    assert [event["taskExecutionId"] for event in shown] == ["call", "call", "call", None]


def test_an_offloaded_payload_has_its_true_size_and_a_lookalike_does_not():
    event = pb.HistoryEvent()
    enclose(event.taskCompleted.result, Ref("bucket", "key", 5_000_000, "00"))
    lookalike = pb.HistoryEvent(
        taskCompleted={"result": {"value": event.taskCompleted.result.value}}
    )

    real, other = (e["payload"] for e in events.described([event, lookalike], 0, 2, 0, "orders"))

    assert (real["offloaded"], real["size"]) == (True, 5_000_000)
    assert (other["offloaded"], other["size"]) == (False, len(other["text"]))


def test_times_beyond_the_calendar_are_held_to_its_ends():
    assert views.time_of(2**63) == "9999-12-31T23:59:59.999999Z"
    assert views.time_of(-(2**63)) == "0001-01-01T00:00:00.000000Z"


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 2**58), st.text(min_size=1, max_size=200) | st.text("\n=/", min_size=1))
def test_a_cursor_comes_back_as_it_was_given(created_at, instance_id):
    position, key = (created_at, instance_id), JobKey(instance_id, "timer-1")

    assert cursors.instance_before(cursors.after_instance(*position)) == position
    assert cursors.reminder_before(cursors.after_reminder(key)) == key
