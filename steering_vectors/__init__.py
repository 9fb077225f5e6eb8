"""The vectors files that load without a flag."""
