"""Protobuf messages. `make protos` regenerates the modules from the `.proto` files."""
