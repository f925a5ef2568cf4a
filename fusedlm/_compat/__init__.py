"""The only files that name private symbols of torch, transformers, peft, trl and sentence-transformers."""
