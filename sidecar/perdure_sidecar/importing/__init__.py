"""Copies the workflows that daprd stored into a Perdure store."""
