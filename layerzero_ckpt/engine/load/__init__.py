"""A load: open the checkpoint on all ranks, match its tensors with the job's, and read them into place."""
