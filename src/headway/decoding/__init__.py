"""Generation, in layers: logits to a token, tokens to a sequence, a sequence to text."""
