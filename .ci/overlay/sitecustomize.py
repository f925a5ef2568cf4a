"""Hides packages that transformers imports if it finds them, and that were installed to suit its newest release."""

import os
import sys

overlay = os.environ["PYTHONPATH"].split(os.pathsep)[0]
for name in ("bitsandbytes", "datasets", "deepspeed", "kernels", "peft", "torchao", "torchvision"):
    if not os.path.exists(os.path.join(overlay, name)):
        sys.modules[name] = None
