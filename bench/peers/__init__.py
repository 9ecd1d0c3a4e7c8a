"""The trainers that Stretto is compared with. They need only PyTorch, and run on any device."""
