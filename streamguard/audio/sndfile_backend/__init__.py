"""File formats that libsndfile handles."""
