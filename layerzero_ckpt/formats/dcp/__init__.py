"""torch.distributed.checkpoint's format.

reader, writer         a plain PyTorch job's state dict
flattening             that nested dict as DCP's flat keys, and back
files, file_writer     the files, which Megatron's torch_dist format has too
chunks                 a tensor that is stored in chunks
"""
