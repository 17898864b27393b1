"""Time, memory, FLOPs and energy."""
