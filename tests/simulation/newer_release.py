"""What a later release could send or leave behind, and this one does not understand."""

from perdure.wire import state_pb2 as st

_FIELD_1000_EMPTY = b"\xc2\x3e\x00"


def unknown_command(app_id, instance_id):
    command = st.Command(app_id=app_id, instance_id=instance_id)
    command.MergeFromString(_FIELD_1000_EMPTY)
    return command
