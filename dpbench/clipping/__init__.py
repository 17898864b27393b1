"""Per-example gradient norms and clipped sums. torch only."""
