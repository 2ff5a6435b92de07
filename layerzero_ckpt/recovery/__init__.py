"""Finding a run's newest save on the nodes' own disks, and reading it from wherever its files are.

`finder` is the way in. `nodes` tells which ranks see the same folder. `spread_root` chooses in a root that has a disk
for each node, as `formats/local_record.py` does in the local tier. `sources` finds a good copy of each file, and
`peer_files` reads it.
"""
