"""The command line of `python -m benchmarks`."""

import argparse


def parse_options(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure layerzero-ckpt beside its peers.")
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--chart", default="benchmark.png")
    parser.add_argument("--rounds", type=int, default=3, help="a figure is the median of this many")
    parser.add_argument("--layers", type=int, default=8, help="about 190 MB each")
    parser.add_argument("--steps", type=int, default=15, help="of training, timed before and after each save")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or npu; two ranks share a single device")
    parser.add_argument(
        "--only",
        choices=["peers", "overlap", "scale", "training", "replicas", "nan"],
        help="default: the first three",
    )
    options = parser.parse_args(argv)
    if options.device != "cpu" and not options.only:  # conversion and the tables on scale use no device
        options.only = "peers"
    return options
