"""One renderer for each protection method."""
