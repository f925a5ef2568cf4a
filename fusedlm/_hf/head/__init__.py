"""The output head and the loss of a language model, computed without building the logits. Start at `loss`."""
