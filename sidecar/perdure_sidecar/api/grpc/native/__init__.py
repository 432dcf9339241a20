"""The default server: libnghttp2 speaks HTTP/2, on the event loop, and this package adds gRPC."""
