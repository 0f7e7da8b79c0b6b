"""Repeats a computation's allocations and launches without running its Python again.

`cache` counts the calls, `recorder` records the third as a `launch_list`, and either
`schedule` or `cuda_graph` turns that into what later calls replay. `prepacking` takes the
packing of filters out of a prediction's list.
"""
