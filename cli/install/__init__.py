"""`sagepatch install`."""
