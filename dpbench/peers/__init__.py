"""Thin adapters that run the same step on other libraries, through their public interfaces."""
