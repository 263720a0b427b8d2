"""OpenCL C 1.2, with neither half arithmetic nor subgroups, launched by pyopencl."""
