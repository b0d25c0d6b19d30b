"""Caffe2's messages, under the name by which its programs import them."""

from outboard_protocol.caffe2.caffe2_pb2 import *  # noqa: F403
