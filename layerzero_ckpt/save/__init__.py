"""A save: `snapshot` takes the job's state, `planner` shares out the writing, and `committer` makes it durable.

`saver` runs these in order. For a background save, `staging` copies the tensors in between.
"""
