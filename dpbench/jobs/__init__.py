"""Settings in, record out."""
