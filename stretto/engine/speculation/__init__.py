"""Speculative decoding: guess a sequence's next tokens cheaply, and check them all in one step of the model."""
