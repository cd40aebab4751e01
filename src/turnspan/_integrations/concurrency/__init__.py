"""The patches that carry a run into threads, greenlets, queues and other processes."""
