"""Serves requests: clients' calls, workers' answers, and the commands of other sidecars."""
