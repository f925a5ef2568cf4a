"""One file for each operation: its options, its passes, and its plain PyTorch form."""
