"""The scorer, which gives every verdict, and its reports."""
