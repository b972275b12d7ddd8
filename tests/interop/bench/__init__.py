"""Ratios measured side by side in one run: `tests/interop/run bench NAME`."""
