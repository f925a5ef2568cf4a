"""Single modules. Each file recognises one kind by probing it, and has what then runs in its place.

Child Linears are still called as modules, so adapters, hooks and sharding work.
"""
