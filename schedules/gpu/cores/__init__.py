"""A block's tile of a matrix product on NVIDIA's tensor cores, from parts that combine freely.

`formats` has the instructions, `layouts` the orders in which a slice can lie in shared memory,
`copies` the ways in which it gets there, and `multiplier` the pipeline of stages around them.
"""
