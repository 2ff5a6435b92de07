"""`python -m patches script.py ...` runs an unedited script with the patches on."""

import os
import runpy
import sys

if len(sys.argv) < 2 or not os.path.exists(sys.argv[1]):
    asked = sys.argv[1:2] in (["-h"], ["--help"])
    missing = f"{sys.argv[1]} does not exist.\n" if sys.argv[1:] and not asked else ""
    print(f"{missing}usage: python -m patches SCRIPT [ARGUMENT ...]", file=sys.stdout if asked else sys.stderr)
    sys.exit(0 if asked else 2)

del sys.argv[0]
sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))  # as for `python script.py`
runpy.run_path(sys.argv[0], run_name="__main__")
