"""Our own format: a manifest, and a file for each rank."""

FORMAT_NAME = "layerzero"  # as the command line shows it
