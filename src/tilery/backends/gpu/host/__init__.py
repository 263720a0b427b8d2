"""The host side of every GPU: signatures, stored programs, drivers, and the executable over them."""
