"""The checkpoints that MindSpeed's own LayerZero saver wrote. They have no index, so it is recovered from the files.

files      one rank's file, under its stage's own names
moments    whose moments are whose, where a file does not name them
summary    what the other ranks need to know of a file
layout     from all summaries to the index of the whole model
placement  where each rank's shard lies in its whole tensor
copies     comparing the copies that several ranks saved
reader     the checkpoint
"""
