"""The compiler, which turns a graph and the shapes of its inputs into programs of primitives.

`decoding` checks an uploaded graph. In a run, a `scope.Scope` lowers it: each node's function in
`operators` emits `primitives`, and `gradients` differentiates those. `segments` decides when to
compute them, and `simplify` builds each program. `onnx` and `caffe2` work on those formats' files.
"""
