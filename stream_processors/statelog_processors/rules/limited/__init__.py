"""Runs users' code under a time limit.

A thread cannot be stopped, and a regular expression or a CEL loop holds the GIL, which freezes every
other thread too. So such code runs in a child process, which the kernel ends when it has used up its
CPU time. This guards against accidents. It is no sandbox: the child has the rights of its parent.
"""
