"""A folder for each format. Every format opens as a `Checkpoint`, and every format is written from one.

To read a new format, give its folder a reader.py that returns a `ForeignCheckpoint`, teach `discovery.format_of` to
recognise it, and list it in `registry`. To write one, give it a writer.py that returns an `Export`, and list that in
convert/targets.py.
"""
