"""Arrays of any library, in and out. Inside Tilery each is a view of the caller's memory."""
