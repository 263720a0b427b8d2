"""HIP for AMD GPUs, built by hipRTC and launched through the HIP runtime."""
