"""`mm-convert WanConverter layerzero_to_mm SOURCE TARGET`, as a script, since it imports all of MindSpeed."""

import sys

from tests.rigs.tiny_wan import run_converter

if __name__ == "__main__":
    run_converter("layerzero_to_mm", *sys.argv[1:])
