"""The CustomResourceDefinitions, generated from the manifest models."""
