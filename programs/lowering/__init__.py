"""Lowering: a torch function of a few small tensors, as straight-line source for numba.

:mod:`tracing` runs the function and follows each number through it, :mod:`operators` says what each
torch operator does to those numbers, and :mod:`symbols` turns the result into source.
"""
