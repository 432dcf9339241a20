"""What a source tree offers its users, as they would see it, and the listing of the release's.

Each observer takes a tree and a scratch directory. It returns subjects, such as a command or a
route, each with its facts, such as flags or the fields of a reply.
"""

from pathlib import Path

import yaml

LISTING = Path(__file__).with_name("released.yaml")


def assert_nothing_is_missing(part, observed):
    missing = []
    for subject, facts in yaml.safe_load(LISTING.read_text())[part].items():
        if subject in observed:
            missing += [f"{subject}: {fact}" for fact in facts if fact not in observed[subject]]
        else:
            missing.append(subject)
    assert not missing, "\n".join(["The release offered these, and they are gone:", *missing])
