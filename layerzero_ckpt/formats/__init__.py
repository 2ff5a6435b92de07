"""One module for each format. Every format opens as a Checkpoint, and every format is written from one."""
