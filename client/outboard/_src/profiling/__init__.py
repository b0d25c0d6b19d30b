"""What `Function.profile` measures and gives. See protos/outboard/v1/profile.proto."""
