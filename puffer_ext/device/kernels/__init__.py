"""Triton kernels. Importing any of these modules imports Triton.

Every kernel has a first axis of tasks. A GPU gets few of them in a program, and the interpreter,
whose cost is by the program, gets many. Loops use `while`, as the interpreter cannot take a tensor
as the bound of a `range` on every NumPy.
"""
