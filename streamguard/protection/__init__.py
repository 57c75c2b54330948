"""Protection of arrays, files and directories, and enrollment."""
