"""The time and memory that ``inspect`` takes for a folder of real-size models.

    python benchmarks/listing.py [COUNT ...]

The files are sparse. They have the headers of all the models in the tests, in turn.
"""

from __future__ import annotations

import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from timing import measure

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from headers import headers, write_header


def main() -> None:
    print("| models | seconds | peak MB |\n|---|---|---|")
    for count in map(int, sys.argv[1:] or [500, 5000]):
        with tempfile.TemporaryDirectory() as folder:
            for number, header in enumerate(islice(cycle(headers().values()), count)):
                write_header(Path(folder, str(number % 5), f"{number}.safetensors"), header)
            run = measure([sys.executable, "-m", "weightpress", "inspect", folder, "--json"])
        print(f"| {count} | {run.seconds:.1f} | {run.peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
