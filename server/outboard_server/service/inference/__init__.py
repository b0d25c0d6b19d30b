"""The work behind KServe's inference protocol."""
