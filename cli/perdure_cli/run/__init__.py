"""`perdure run`: plans what to run from flags or a run file, and supervises the processes."""

from perdure_cli.run.command import RunCommand, run

__all__ = ["RunCommand", "run"]
