"""The gRPC service, on asyncio so that an idle stream costs no thread."""
