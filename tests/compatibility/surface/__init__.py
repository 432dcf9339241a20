"""What a source tree offers its users, as they would see it, and the listing of the release's.

Each observer takes a tree and a scratch directory. It returns subjects, such as a command or a
route, each with its facts, such as flags or the fields of a reply.
"""

from pathlib import Path

import yaml

LISTING = Path(__file__).with_name("released.yaml")


def released(part):
    return yaml.safe_load(LISTING.read_text())[part]


def missing(listed, observed):
    """What is listed and was not observed, as lines of text."""
    gone = [subject for subject in listed if subject not in observed]
    return gone + [
        f"{subject}: {fact}"
        for subject, facts in listed.items()
        for fact in facts
        if subject in observed and fact not in observed[subject]
    ]
