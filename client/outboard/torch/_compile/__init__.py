"""The back end "outboard" of `torch.compile`. Each of Dynamo's graphs is one instruction."""
