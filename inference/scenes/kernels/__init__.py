"""The compiled half of the scene engine. It is compiled once, and serves every program.

Nothing here allocates, and a program's own code is reached only through the hooks in :mod:`native`.
"""
