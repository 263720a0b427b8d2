"""The targets `vulkan` and `webgpu`: WGSL that needs no optional feature, launched by `wgpu`."""
