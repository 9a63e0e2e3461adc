"""`tvai-mca bench --all`, which from a clone writes to benchmarks/results."""

import sys

from tvai_mca.benchmarks.report import RESULTS
from tvai_mca.cli import main

output = [] if "--quick" in sys.argv else ["--output", str(RESULTS)]
sys.exit(main(["bench", "--all", *output, *sys.argv[1:]]))
