"""What the back ends that keep their state in GPU memory share."""
