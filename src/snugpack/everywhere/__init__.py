"""``snugpack run``: pack every ``Trainer`` of a program that has never heard of snugpack.

The command becomes the program, with ``startup/`` on its ``PYTHONPATH``. Python imports ``sitecustomize`` from there,
also in each process that the program starts. Nothing heavy is imported before the program asks for it.
"""
