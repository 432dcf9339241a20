"""Where the details section keeps each activity's `Deliveries`. This is part of the stored format.

Even keys are for the execution's own tasks, by id. Odd keys are for stragglers, by outbox number.
"""

from perdure_sidecar.core.ledger import Task

FIRST = 1 << 20


def of_task_id(task_id: int) -> int:
    return FIRST + 2 * (task_id & 0xFFFFFFFF)


def of_task(task_id: int, task: Task) -> int:
    if task.outbox_number is None:
        return of_task_id(task_id)
    return FIRST + 2 * task.outbox_number + 1


def is_stragglers(key: int) -> bool:
    return key >= FIRST and key % 2 == 1
