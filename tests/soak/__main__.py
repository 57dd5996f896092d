"""`make soak`"""

import argparse
import random
import tempfile

from tests.soak.weekend import soak

parser = argparse.ArgumentParser(prog="python -m tests.soak")
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
args = parser.parse_args()
print(f"seed {args.seed}", flush=True)
with tempfile.TemporaryDirectory(prefix="jaxckpt-soak-") as folder:
    step = soak(folder, args.seed, args.rounds, lambda text: print(text, flush=True))
print(f"Step {step} has the bits of an undisturbed run.")
