"""For each field that `intake` refuses past a limit, a message that is just past it."""

from typing import NamedTuple

from google.protobuf.message import Message

from perdure_sidecar.core import intake, limits


class Case(NamedTuple):
    path: tuple[str, ...]
    rule: intake.Text | intake.Items | intake.Time

    @property
    def name(self):
        return f"{'.'.join(self.path)}-{type(self.rule).__name__}"


def past_limits(kind, path=()):
    cases = []
    for name, rule in intake.RULES[kind].items():
        for each in (rule, rule.each) if isinstance(rule, intake.Items) else (rule,):
            if each is intake.NESTED:
                cases += past_limits(type(_inside(kind(), name)), (*path, name))
            elif isinstance(each, intake.Text | intake.Items | intake.Time):
                cases.append(Case((*path, name), each))
    return cases


def holding(kind, case, **fields):
    message = level = kind(**fields)
    *outer, name = case.path
    for step in outer:
        level = _inside(level, step)
    value, rule, field = getattr(level, name), case.rule, level.DESCRIPTOR.fields_by_name[name]
    if isinstance(rule, intake.Time):
        value.seconds = limits.LAST_SECOND + 1
    elif isinstance(rule, intake.Items):
        # Parsing builds a long list many times faster than appending does.
        value.add() if field.message_type else value.append(1 if field.enum_type else "")
        level.ParseFromString(level.SerializeToString() * (rule.most + 1))
    elif isinstance(value, Message):
        value.value = "x" * (rule.most + 1)
    elif field.is_repeated:
        value.append("x" * (rule.most + 1))
    else:
        setattr(level, name, "x" * (rule.most + 1))
    return message


def _inside(message, name):
    value = getattr(message, name)
    return value if isinstance(value, Message) else value.add()
