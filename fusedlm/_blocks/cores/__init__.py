"""Each file here defines one core, as `CORE`, and has a namesake in csrc/ops/blocks. A core is a NamedTuple with:

read(trace, section)    a class method: the core that explains these calls. None if they are another kind's.
named(call)             its parameters as its C file names them, with those of this call's inputs that it reads

Padding is skipped through a core without asking, so one that mixes tokens must read the documents from its call.
"""

import importlib
import pkgutil

CORES = tuple(importlib.import_module(f"{__name__}.{found.name}").CORE for found in pkgutil.iter_modules(__path__))
