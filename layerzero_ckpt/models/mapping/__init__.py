"""The terms in which a model family is described. Nothing here knows a particular family.

family           what every family has: rules, detection, a map of settings
rules            which of the Hugging Face tensors make each of Megatron's
operations       how they make it, and back
language         the families of transformers' language models
diffusion        the families of Diffusers' models
vision           the families of transformers' vision-language models
stacked_experts  experts that transformers has in one tensor
nearest          the family that a model of none comes closest to
cuts             how tensor parallelism cuts a family's own modules
run              a language model's training run
attention        the window and the scale of attention that a run trained with
rope             the rotary embedding, in both directions
experts          the tensors of a mixture of experts
routing          how a run chose and weighted its experts
latent           multi-head latent attention
mtp              the layers of multi-token prediction
"""
