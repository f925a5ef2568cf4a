"""The only files that name private symbols of torch, transformers, peft and trl."""
