"""A save: `snapshot` takes the job's state, `planner` shares out the writing, and `committer` makes it durable.

`saver` runs these in order. For a background save, `staging` copies the tensors in between. `contents` writes a rank's
file for the committer. `replicas` and `copies` compare tensors that several ranks hold, while `replication` copies
whole files to other nodes, mostly for `local_tier`.
"""
