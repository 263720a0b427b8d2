"""The lowering, printing and launching that all GPU targets share."""
