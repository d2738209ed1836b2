"""This private package takes the collector's steps to a batch on the device: ingress, ring, sampler and pipelines."""
