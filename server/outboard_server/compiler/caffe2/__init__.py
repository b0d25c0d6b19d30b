"""Rewrites of Caffe2 nets that leave their results as they were."""
