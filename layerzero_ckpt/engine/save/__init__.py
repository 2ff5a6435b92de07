"""A save: take a snapshot, plan who writes what, stage it on the host, write it and commit it."""
