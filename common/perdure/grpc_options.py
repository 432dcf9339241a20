"""What every grpcio server here needs. It is apart from the transport, which is slow to import."""

NO_SHEDDING_BY_AGE = ("grpc.server_max_unrequested_time_in_server", 24 * 3600)
"""In seconds. By default, a server cancels a call that its event loop has not taken within 30."""
