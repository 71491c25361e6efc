"""What people bring: adapters, and checkpoints in each quantized format."""
