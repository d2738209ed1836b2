"""Private. From the collector to a batch on the device: ingress, ring, sampling and the two pipelines."""
