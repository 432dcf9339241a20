"""The apps that put load on a contender. Each is a process that speaks `closed_loop`'s protocol."""
