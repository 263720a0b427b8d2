"""The printer that all C-like targets share."""
