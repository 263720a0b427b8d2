"""What sm_90 adds to tile programs: tensor copies, copies between blocks, and producer warps."""
