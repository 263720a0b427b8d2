"""`tilery.carver.roller`."""
