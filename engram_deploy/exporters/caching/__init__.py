"""A decoder's plain forward, traced and given a cache."""
