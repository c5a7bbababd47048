"""The caption losses. Tensors in, tensors out: they know no detector."""
