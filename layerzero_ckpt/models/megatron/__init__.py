"""What is known of Megatron's tensors and arguments. Live models, readers and exporters all take it from here.

names            the well-known tensors, and the two spellings of a norm
tensor_parallel  how a tensor is cut, gated weights included
experts          numbered experts
packed_experts   the matrices of the legacy grouped GEMM
expert_layout    which experts a rank's file holds
stages           a stage's layer numbers against the whole model's
pipeline         what the arguments say of layers, no-op layers and stages
ties             the output layer that shares the embedding's weight
vocabulary       tokens and padding
arguments        who made a set of arguments, and which of them describe the layout
known_arguments  which arguments change what a model computes
"""
