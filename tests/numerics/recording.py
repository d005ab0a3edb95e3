"""Reads and writes the recorded bits."""

import json
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded.json")


class VersionNotRaised(Exception):
    pass


def read_recording(path=RECORDED):
    return json.loads(path.read_text())


def write_recording(path, version, cases):
    """New cases may be added under the same version. A recorded one may change or go only with a higher version."""
    old = read_recording(path)
    changed = [name for name, bits in old["cases"].items() if cases.get(name) != bits]
    if version < old["numerics_version"] or (changed and version == old["numerics_version"]):
        raise VersionNotRaised(
            f"version {old['numerics_version']} is recorded, and these cases differ from it: {changed}; "
            f"if that is meant, set NUMERICS_VERSION in pd/backends/numerics.py to {old['numerics_version'] + 1}"
        )
    path.write_text(json.dumps({"numerics_version": version, "cases": cases}, indent=2) + "\n")
