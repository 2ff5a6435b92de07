"""Optimizer state by name, put back in the form that the live optimizer keeps it.

`planner` plans the groups, `param_state` each parameter, and `restore` carries the plan out.
"""
