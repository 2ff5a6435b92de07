"""What a model's tensors are, apart from any file or process.

megatron/  Megatron's tensors and arguments
mapping/   the terms in which a family is described: rules, operations and settings
families/  one description for each Hugging Face or Diffusers family
"""
