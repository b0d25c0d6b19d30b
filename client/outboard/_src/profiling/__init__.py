"""What `Function.profile` measures and returns. See protos/outboard/v1/profile.proto."""
