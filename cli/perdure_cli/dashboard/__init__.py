"""`perdure dashboard`: static pages, and a guarded proxy to the management API of sidecars."""
