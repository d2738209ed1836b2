"""Defines the CudaMpsTraining resource: its spec, its pod options and its status."""
