"""Launches whose parts wait for one another: roles, clusters, asynchronous work and thread-level kernels.

Threads that are at one place in the program form a task, which runs in lockstep as a whole block does
elsewhere. One schedule is run, so races are found from the order that barriers give, not from its result.
"""
