"""The command line: argument parsing and display, with one module for each command.

Every flag is spelled out in its `Option`, so that renaming a parameter cannot change it.
"""
