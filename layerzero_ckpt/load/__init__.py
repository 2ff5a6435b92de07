"""A load: `choice` opens the checkpoint, `loader` plans and fills, and `verdict` judges the plan in between.

`weights`, `optimizer`, `module_state` and `run_state` each plan one kind of state without changing the job.
"""
