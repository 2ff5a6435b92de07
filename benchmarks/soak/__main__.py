import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import soak

from .director import run
from .stores import Bucket, Folder

parser = argparse.ArgumentParser(description=soak.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--faults", "--kills", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--folder", help="on the file system to test. One with under 256 MiB free is filled up at times.")
parser.add_argument("--s3", action="store_true", help="save to an S3 server that is started on loopback")
parser.add_argument("--tier", action="store_true", help="make half of the saves in a local tier of two nodes")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
    store = Bucket(Path(scratch)) if arguments.s3 else Folder(Path(scratch))
    try:
        print(json.dumps(run(store, arguments.faults, arguments.seed, tier=arguments.tier), indent=2))
    finally:
        store.close()
print("No acknowledged checkpoint was lost, and no wrong byte was loaded.")
