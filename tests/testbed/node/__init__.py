"""What runs inside the testbed's namespaces, and the keeper that makes and removes them."""
