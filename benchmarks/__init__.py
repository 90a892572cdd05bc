"""Headway beside its peers, as whole processes on the same machine. See docs/performance.md."""
