"""Caffe2's Python interface, run by an Outboard server.

The modules are those of `caffe2.python`, and `caffe2_pb2`. They build nets and compute nothing.
"""
