"""The stubs of KServe's inference protocol, which have a descriptor pool of their own."""
