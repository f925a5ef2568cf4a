"""The output head and the loss of a language model, computed without building the logits.

loss        the model's forward and its loss function
passes      makes the head return unbuilt logits during one forward pass
logits      those logits in eager code: a tensor that is computed only if it is read
traced      the same under torch.compile
projection  the head's operands, kept so that lazy logits are right or raise
logprobs    the arguments and the output of `return_log_probs=True`
tying       an input embedding that adds its gradient to the tied head's
trl         TRL's trainers, which call a head of their own
"""
