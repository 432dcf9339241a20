"""Lists the surface of the release. Usage: python -m tests.compatibility.surface

Run it after teaching an observer to see more. It reads nothing of the working tree's surface.
"""

import tempfile
from pathlib import Path

import yaml

from tests.compatibility.surface import LISTING, cluster, commands, operator, schemas
from tests.compatibility.trees import RELEASE, released_tree

listing = {}
for module in (commands, schemas, cluster, operator):
    with tempfile.TemporaryDirectory() as directory:
        observed = module.observe(released_tree(), Path(directory))
    part = module.__name__.rpartition(".")[2]
    listing[part] = {subject: sorted(facts) for subject, facts in observed.items()}
header = f"# Written from {RELEASE[:7]} by `python -m tests.compatibility.surface`. Do not edit.\n"
LISTING.write_text(header + yaml.safe_dump(listing, width=200))
