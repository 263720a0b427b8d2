"""Arrays of any library, in and out. Inside Tilery each is a NumPy view of the caller's memory."""
