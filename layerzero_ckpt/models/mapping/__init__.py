"""The terms in which a model family is described. Nothing here knows a particular family.

family      what every family has: rules, detection, a map of settings
rules       which of the library's tensors make each of Megatron's
operations  how they make it, and back
language    the families of transformers' language models
diffusion   the families of Diffusers' models
run         a language model's training run
attention   the window and the scale of attention that a run trained with
rope        the rotary embedding, in both directions
experts     the tensors of a mixture of experts
routing     how a run chose and weighted its experts
latent      multi-head latent attention
mtp         the layers of multi-token prediction
"""
