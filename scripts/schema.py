"""Writes the published schema of `verify --json`."""

import json
from pathlib import Path

from deploytool import Verdict
from deploytool.reports.documents import schema_of

PATH = Path(__file__).parents[1] / "docs" / "verify.schema.json"

if __name__ == "__main__":
    PATH.write_text(json.dumps(schema_of(Verdict), indent=1) + "\n", encoding="utf-8")
