"""This private package puts MuJoCo on the host and MuJoCo Warp on a device behind one interface."""
