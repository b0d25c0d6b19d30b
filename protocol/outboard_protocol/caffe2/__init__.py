"""Caffe2's message format, which the client builds and the server rewrites."""
