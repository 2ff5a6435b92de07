"""What a month on a shared cluster brings, in minutes: python -m benchmarks.soak [--faults 1000] [--s3]

Jobs of two ranks save into one root without pause, while a reader and `layerzero-ckpt prune` work on it. The seed
chooses the faults and their delays; the scheduler of the machine adds chance of its own. After each fault all writers
are stopped, and the root is compared with a model of what must be loadable.
"""
