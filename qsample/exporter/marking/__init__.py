"""Recognise a model's norms, rotary embedding and activations, so that a trace has them as `nn.markers`.

Families write these in many ways, so they are recognised by what they compute and not by how. The model's own code is
run on random numbers, and a marker replaces it only if it gives the same result. Anything else is traced as it is.
"""
