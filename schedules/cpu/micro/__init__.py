"""The innermost loops, which work in registers."""
