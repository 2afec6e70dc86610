"""The long pass: `python -m models.generated --count 2000 --first 0`."""

import argparse
import gc
import os
import sys

from models.generated.sweep import report, sweep

# Each program runs once, so optimising it does not pay.
CHEAPEST = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m models.generated")
    parser.add_argument("--count", type=int, default=2000, help="of legal models")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--fit-every", type=int, default=0, metavar="K", help="fit every K-th model"
    )
    options = parser.parse_args()
    os.environ.setdefault("XLA_FLAGS", " ".join(CHEAPEST))
    gc.freeze()
    gc.set_threshold(50_000)  # The default spends a tenth of the time collecting.
    return report(sweep(options.first, options.count, options.fit_every))


if __name__ == "__main__":
    sys.exit(main())
