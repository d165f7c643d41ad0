"""`line_coverage.py BUILD PERCENT` prints the line coverage of csrc/metal, and fails below that."""

import json
import subprocess
import sys
from pathlib import Path

build, least = Path(sys.argv[1]), float(sys.argv[2])
merged = build / "counts/merged.profdata"
subprocess.run(
    ["llvm-profdata-19", "merge", "-o", merged, *build.glob("counts/*.profraw")], check=True
)
backend = Path(__file__).resolve().parents[2] / "csrc/metal"
export = ["llvm-cov-19", "export", "--summary-only", f"--instr-profile={merged}"]
(report,) = json.loads(subprocess.check_output([*export, *build.glob("_core.*so"), backend]))[
    "data"
]

rows = [
    (str(Path(file["filename"]).relative_to(backend)), file["summary"]["lines"])
    for file in report["files"]
]
for name, lines in [*rows, ("csrc/metal", report["totals"]["lines"])]:
    print(f"{name:28} {lines['covered']:4} of {lines['count']:4} lines {lines['percent']:6.1f}%")
if report["totals"]["lines"]["percent"] < least:
    sys.exit(f"the line coverage of csrc/metal is below {least:g}%")
