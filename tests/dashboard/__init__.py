"""A package, so that Chromium and the sidecar can last for exactly these tests."""
