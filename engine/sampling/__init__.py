"""Turns logits into tokens: parameters, penalties, grammars and the sampler."""
