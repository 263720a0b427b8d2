"""Thread-level kernels, in the spelling of TVM's TIRx: `T.device_entry()`, its scope ids and instructions."""
